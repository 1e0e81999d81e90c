#include <gmock/gmock.h>

#include "support/process.hpp"

namespace lockstep::testing {
namespace {

TEST(CommandLine, AnUnknownCommandIsReportedOnce) {
  const Outcome outcome = run_lockstep({"trian"}, {.ranks = 3});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.err, "lockstep: error: `trian` is not a command; did you mean train?\n");
}

TEST(CommandLine, NamesTheRemedyForASlip) {
  for (const auto& [words, remedy] :
       {std::pair<Words, std::string>{{"dance"}, "`lockstep --help` lists them"},
        {{"generate", "model", "--top_k=3"}, "did you mean --top-k?"},
        {{"export", "model", "--ouput", "a"}, "did you mean --output?"},
        {{"generate", "model", "hello"}, "the text as --prompt"},
        {{"generate", "model", "--prompt", "--json"}, "--prompt has no value before --json"}}) {
    const Outcome outcome = run_lockstep(words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, ::testing::HasSubstr(remedy));
  }
  EXPECT_EQ(run_lockstep({"help", "train"}).out, run_lockstep({"train", "--help"}).out);
}

TEST(CommandLine, HelpNeedsNoLauncher) {
  const Outcome outcome = run_lockstep({"--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, ::testing::HasSubstr("Usage:"));
}

TEST(CommandLine, TheVersionDescribesTheBuild) {
  const Outcome outcome = run_lockstep({"--version"});
  EXPECT_EQ(outcome.status, 0);
  for (const char* line : {"^lockstep [0-9.]+\n", "commit +([0-9a-f]{12}|unknown)", "back end +Kokkos [0-9]",
                           "instruction set +[a-z]", "MPI +[A-Z]", "libraries +HDF5 [0-9]"})
    EXPECT_THAT(outcome.out, ::testing::ContainsRegex(line));
  EXPECT_THAT(outcome.out, ::testing::Not(::testing::ContainsRegex(" (,|\n)"))) << "a version is missing";
}

}  // namespace
}  // namespace lockstep::testing

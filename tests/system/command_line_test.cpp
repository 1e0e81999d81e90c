#include <gmock/gmock.h>

#include "support/process.hpp"

namespace lockstep::testing {
namespace {

TEST(CommandLine, AnUnknownCommandIsReportedOnce) {
  const Outcome outcome = run_lockstep({"trian"}, {.ranks = 3});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.err, "lockstep: error: `trian` is not a command; `lockstep --help` lists them\n");
}

TEST(CommandLine, HelpNeedsNoLauncher) {
  const Outcome outcome = run_lockstep({"--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, ::testing::HasSubstr("Usage:"));
}

}  // namespace
}  // namespace lockstep::testing

#include <gmock/gmock.h>
#include <sched.h>

#include "support/process.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

TEST(Check, PassesAndLeavesNothingBehind) {
  const Scratch scratch;
  const Outcome outcome = run_lockstep({"check", "--dir", scratch.path()}, {.ranks = 3});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  for (const char* line : {"3 ranks on 1 node", "rank 2 on ", "Messages: ok", "Files: ok", "Training: ok",
                           "All checks passed"}) {
    EXPECT_THAT(outcome.out, HasSubstr(line));
  }
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
}

TEST(Check, SaysWhatToChangeAndGoesOn) {
  const Scratch scratch;
  const std::string processor = std::to_string(sched_getcpu());
  const Outcome outcome = Process({"taskset", "-c", processor, LOCKSTEP_PROGRAM, "check", "--dir",
                                   scratch.write("file", "") + "/runs"},
                                  {.ranks = 2, .threads = 2})
                              .wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("runs 4 threads on 1 processor; start fewer ranks"));
  EXPECT_THAT(outcome.out, HasSubstr("Files: FAILED"));
  EXPECT_THAT(outcome.out, HasSubstr("a directory with free space that every node can write"));
  EXPECT_THAT(outcome.out, HasSubstr("Training: ok"));
  EXPECT_EQ(outcome.err, "lockstep: error: the check found 1 fault; see the lines above\n");
}

}  // namespace
}  // namespace lockstep::testing

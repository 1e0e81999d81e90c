#include <gmock/gmock.h>

#include <filesystem>

#include "support/process.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

TEST(Inspect, VerifiesADataset) {
  const Scratch scratch;
  const std::string prefix = scratch / "corpus";
  ASSERT_EQ(run_lockstep({"prepare", scratch.write("a.txt", "some text"), "--output", prefix}).status, 0);
  EXPECT_EQ(run_lockstep({"inspect", prefix}).status, 0);
  std::filesystem::resize_file(prefix + ".bin", 4);
  EXPECT_EQ(run_lockstep({"inspect", prefix}).status, 2);
}

TEST(Inspect, ReportsADamagedRunOnceAndChangesNothing) {
  const Scratch scratch;
  std::filesystem::create_directory(scratch / "checkpoints");
  scratch.write("status", "paused\n");
  scratch.write("metrics.csv", "step,loss,valid_loss\n1,2.5,\n2,2.");
  const Outcome young = run_lockstep({"inspect", scratch.path()});
  EXPECT_EQ(young.status, 0);
  EXPECT_THAT(young.out, HasSubstr("paused\n"));
  EXPECT_THAT(young.out, HasSubstr("step 1, loss 2.5\n"));

  const std::string checkpoint = scratch.write("checkpoints/step-00000001.h5", "not HDF5");
  const Outcome damaged = run_lockstep({"inspect", scratch.path()}, {.ranks = 2});
  EXPECT_EQ(damaged.status, 2);
  EXPECT_THAT(damaged.err, ::testing::MatchesRegex("lockstep: error: [^\n]*01.h5 is damaged: [^\n]*\n"));
  EXPECT_TRUE(std::filesystem::exists(checkpoint));
}

}  // namespace
}  // namespace lockstep::testing

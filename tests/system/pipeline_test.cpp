#include <gmock/gmock.h>

#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using Overrides = std::vector<std::string>;

void train_in_stages(const TinyRun& run, const std::string& dir, int data, int stages, Overrides overrides,
                     const Overrides& more = {}) {
  overrides.push_back("--parallel.pipeline=" + std::to_string(stages));
  overrides.insert(overrides.end(), more.begin(), more.end());
  const Outcome outcome = run.train(dir, overrides, {.ranks = data * stages, .threads = 1});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
}

// Stages only move activations, so nothing is rounded differently. With four, each has a single unit.
TEST(Pipeline, WithoutTiedWeightsHasTheBitsOfOneRank) {
  const TinyRun run;
  const Overrides untied = {"--model.tied=false", "--train.precision=bf16"};
  train_in_stages(run, "one", 1, 1, untied);
  train_in_stages(run, "staged", 1, 4, untied, {"--run.stop_after=2"});
  train_in_stages(run, "staged", 2, 3, untied,
                  {"--run.stop_after=3", "--zero.stage=3", "--train.recompute=full"});
  train_in_stages(run, "staged", 1, 1, untied, {"--run.stop_after=4"});
  train_in_stages(run, "staged", 2, 2, untied, {"--zero.stage=0", "--run.shared_memory=false"});
  EXPECT_EQ(run.difference("one", "staged"), "");
}

TEST(Pipeline, WithFewerRoundsThanStages) {
  const TinyRun run;
  const Overrides short_step = {"--model.tied=false", "--train.global_batch=2", "--train.steps=2"};
  train_in_stages(run, "one", 1, 1, short_step);
  train_in_stages(run, "staged", 2, 3, short_step);
  EXPECT_EQ(run.difference("one", "staged"), "");
}

TEST(Pipeline, WithTiedWeightsHasTheBitsOfOneRank) {
  const TinyRun run;
  train_in_stages(run, "one", 1, 1, {});
  train_in_stages(run, "mixed", 2, 2, {"--run.stop_after=2", "--zero.stage=3"});
  train_in_stages(run, "mixed", 1, 3, {"--run.stop_after=4", "--run.shared_memory=false"});
  train_in_stages(run, "mixed", 2, 2, {"--zero.stage=0", "--train.recompute=full"});
  EXPECT_EQ(run.difference("one", "mixed"), "");
}

TEST(Pipeline, TakesTheRouteOfGpus) {
  const TinyRun run;
  train_in_stages(run, "one", 1, 1, {"--train.steps=2"});
  train_in_stages(run, "staged", 2, 3, {"--train.steps=2", "--gpu=rehearse", "--zero.stage=3"});
  EXPECT_LT(run.distance("one", "staged"), 1e-4);
}

TEST(Pipeline, RefusesAMeshThatCannotWork) {
  const TinyRun run;
  const auto refusal = [&](int ranks, const Overrides& overrides) {
    const Outcome outcome = run.train("refused", overrides, {.ranks = ranks, .threads = 1});
    EXPECT_EQ(outcome.status, 2);
    return outcome.err;
  };
  EXPECT_THAT(refusal(1, {"--parallel.pipeline=2"}), HasSubstr("a multiple of 2 ranks, and the job has 1"));
  EXPECT_THAT(refusal(4, {"--parallel.pipeline=4", "--model.layers=1"}), HasSubstr("use at most 3"));
  EXPECT_THAT(refusal(1, {"--parallel.pipeline=2", "--optimizer.type=onebit-adam",
                          "--optimizer.freeze_step=2", "--zero.stage=0"}),
              HasSubstr("1-bit Adam needs whole"));
}

}  // namespace
}  // namespace lockstep::testing

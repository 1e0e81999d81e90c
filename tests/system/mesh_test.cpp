// Tensor, data and pipeline sizes together.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

struct Sizes {
  int tensor, data, pipeline;
};

void train_on_mesh(const TinyRun& run, const std::string& dir, Sizes sizes, const Words& words) {
  const Words mesh = {fmt::format("--parallel.tensor={}", sizes.tensor),
                      fmt::format("--parallel.pipeline={}", sizes.pipeline), "--model.attention_dropout=0.2"};
  const Outcome outcome =
      run.train(dir, mesh + words, {.ranks = sizes.tensor * sizes.data * sizes.pipeline, .threads = 1});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
}

TEST(WholeMesh, FollowsOneRankToRounding) {
  const TinyRun run;
  train_on_mesh(run, "one", {1, 1, 1}, {});
  train_on_mesh(run, "eight", {2, 2, 2}, {});
  EXPECT_LT(run.distance("one", "eight"), 1e-4);
}

// The path passes once each way between any two of the three meshes.
TEST(WholeMesh, ResumesOnAnyOther) {
  const TinyRun run;
  const Words steps = {"--train.steps=7", "--model.sequence=12"};
  train_on_mesh(run, "one", {1, 1, 1}, steps);
  constexpr Sizes kTensor{2, 1, 1}, kPipeline{1, 1, 2}, kAll{2, 2, 2};
  int step = 0;
  for (const Sizes sizes : {kTensor, kPipeline, kAll, kTensor, kAll, kPipeline, kTensor})
    train_on_mesh(run, "moved", sizes, steps + Words{fmt::format("--run.stop_after={}", ++step)});
  EXPECT_EQ(run.status("moved"), "finished");
  EXPECT_LT(run.distance("one", "moved"), 1e-4);
}

// LAMB's norms cross all three axes, and its two passes go through the host's memory.
TEST(WholeMesh, KeepsItsBitsWithOffloadRecomputationAndSixteenBits) {
  const TinyRun run;
  const Words job = {"--optimizer.type=lamb", "--train.precision=bf16", "--train.steps=3",
                     "--model.sequence=12", "--gpu=rehearse"};
  train_on_mesh(run, "plain", {2, 1, 2}, job);
  train_on_mesh(run, "lean", {2, 2, 2},
                job + Words{"--zero.stage=3", "--train.recompute=full", "--zero.offload=cpu",
                            "--zero.offload_weights=cpu"});
  EXPECT_EQ(run.difference("plain", "lean"), "");
}

}  // namespace
}  // namespace lockstep::testing

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

struct Layout {
  int ranks;
  int threads;
  int stage;
  bool recompute;

  std::string name() const {
    return fmt::format("{}-ranks-{}-threads-stage-{}-{}", ranks, threads, stage, recompute ? "full" : "none");
  }
};

void train(const TinyRun& run, const std::string& dir, const Layout& layout,
           std::vector<std::string> overrides) {
  overrides.push_back(fmt::format("--zero.stage={}", layout.stage));
  overrides.emplace_back(layout.recompute ? "--train.recompute=full" : "--train.recompute=none");
  const Outcome outcome = run.train(dir, overrides, {.ranks = layout.ranks, .threads = layout.threads});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
}

void expect_same_bits(const std::vector<Layout>& layouts, const std::vector<std::string>& overrides) {
  const TinyRun run;
  train(run, "one", {1, 1, 0, false}, overrides);
  for (const Layout& layout : layouts) {
    train(run, layout.name(), layout, overrides);
    EXPECT_EQ(run.difference("one", layout.name()), "") << layout.name();
  }
}

// Five micro-batches: none of 2, 3 and 4 ranks divides them.
TEST(SameBits, OnEveryRankCountAndStage) {
  std::vector<Layout> layouts;
  for (int ranks = 1; ranks <= 4; ++ranks) {
    for (int stage = 0; stage <= 3; ++stage)
      layouts.push_back({ranks, 1 + (ranks + stage) % 3, stage, (ranks + stage) % 2 == 1});
  }
  expect_same_bits(layouts, {});
}

TEST(SameBits, InOneRoundAndWithRanksToSpare) {
  expect_same_bits({{2, 1, 0, false}, {2, 2, 2, true}, {2, 1, 3, false}, {3, 1, 1, false}, {4, 1, 3, true}},
                   {"--train.global_batch=4"});
}

TEST(SameBits, WithOneMicroBatch) {
  expect_same_bits({{1, 2, 3, true}, {2, 1, 2, false}}, {"--train.global_batch=2"});
}

// One head is too little for three threads, so attention's backward pass takes its other route.
TEST(SameBits, WithMoreThreadsThanHeads) {
  expect_same_bits({{1, 3, 2, false}, {1, 7, 2, false}}, {"--model.heads=1", "--model.sequence=300",
                                                          "--train.micro_batch=1", "--train.global_batch=2"});
}

// Three heads share their keys. Seven threads make attention's backward pass take its other route.
TEST(SameBits, InTheLlamaFamily) {
  expect_same_bits(
      {{3, 1, 3, true}, {2, 2, 2, false}, {1, 7, 1, false}},
      {"--model.family=llama", "--model.kv_heads=1", "--model.head_size=22", "--model.biases=qkv",
       "--model.sequence=300", "--train.micro_batch=1", "--train.global_batch=4", "--train.steps=3"});
}

TEST(SameBits, AcrossStopsAndChangesOfLayout) {
  const TinyRun run;
  train(run, "unbroken", {1, 1, 0, false}, {});
  train(run, "broken", {4, 1, 3, true}, {"--run.stop_after=1"});
  EXPECT_EQ(run.status("broken"), "stopped");
  EXPECT_EQ(run.column("broken", "step").size(), 1);
  train(run, "broken", {3, 2, 0, false}, {"--run.stop_after=2"});
  train(run, "broken", {1, 3, 1, false}, {"--run.stop_after=4"});
  train(run, "broken", {2, 1, 3, false}, {"--run.stop_after=5"});
  train(run, "broken", {3, 1, 2, true}, {});
  EXPECT_EQ(run.status("broken"), "finished");
  EXPECT_EQ(run.difference("unbroken", "broken"), "");
}

TEST(SameBits, In16Bits) {
  const TinyRun run;
  for (const std::string precision : {"bf16", "fp16"}) {
    // With two heads in a micro-batch, attention's backward pass takes its other route on four threads.
    const auto train_on = [&](const std::string& dir, const Layout& layout, const std::string& more) {
      train(run, dir, layout, {"--train.precision=" + precision, "--train.steps=4", "--model.heads=1", more});
    };
    train_on(precision, {1, 1, 0, false}, "--run.keep=1");
    const std::string broken = precision + "-broken";
    train_on(broken, {3, 1, 3, true}, "--run.stop_after=1");
    train_on(broken, {1, 4, 1, false}, "--run.stop_after=2");
    train_on(broken, {2, 1, 0, true}, "--run.stop_after=3");
    train_on(broken, {2, 2, 2, false}, "--run.keep=1");
    EXPECT_EQ(run.difference(precision, broken), "") << precision;
  }
  EXPECT_EQ(run.difference("bf16", "fp16"), "metrics.csv's loss");
}

TEST(SameBits, WhileSavingAtEveryStep) {
  const TinyRun run;
  train(run, "plain", {2, 1, 2, false}, {});
  train(run, "saving", {2, 1, 2, false}, {"--run.save_every=1", "--run.keep=6"});
  // What a save wrote beside the next step is the state of its own.
  train(run, "resumed", {3, 1, 3, false}, {"--run.resume_from=" + run.checkpoints("saving").at(2)});
  EXPECT_EQ(run.difference("plain", "saving"), "");
  EXPECT_EQ(run.column("resumed", "loss").back(), run.column("plain", "loss").back());
}

TEST(SameBits, FromTheRunsOwnInputFile) {
  const TinyRun run;
  train(run, "first", {1, 1, 2, false}, {"--optimizer.lr=2e-3"});
  run.scratch().write("tiny.ini", read_file(run.scratch() / "first/input.ini"));
  train(run, "second", {1, 1, 2, false}, {});
  EXPECT_EQ(run.difference("first", "second"), "");
}

TEST(SameBits, ButNotWithAnotherSeedOrWithoutDropout) {
  const TinyRun run;
  train(run, "one", {1, 1, 2, false}, {});
  for (const std::string change : {"--train.seed=5", "--model.attention_dropout=0"}) {
    train(run, change.substr(2), {1, 1, 2, false}, {change});
    EXPECT_EQ(run.difference("one", change.substr(2)), "metrics.csv's loss");
  }
}

}  // namespace
}  // namespace lockstep::testing

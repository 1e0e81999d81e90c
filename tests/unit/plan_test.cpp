#include <gmock/gmock.h>

#include <random>

#include "input/parameters.hpp"
#include "optim/settings.hpp"
#include "plan/plan.hpp"

namespace lockstep::plan {
namespace {

Job gpt2(const std::vector<std::string>& overrides) {
  const std::string path = LOCKSTEP_SOURCE_DIR "/inputs/gpt2-124m.ini";
  return input::Parameters(input::read_parameter_file(path), path, overrides).job();
}

// The values are Megatron-DeepSpeed's.
TEST(LearningRate, FollowsEachSchedule) {
  const auto expect = [](optim::Decay schedule, Index updates, double rate) {
    const optim::Settings settings{
        .lr = 1e-3, .min_lr = 1e-4, .schedule = schedule, .warmup_steps = 5, .decay_steps = 50};
    EXPECT_NEAR(optim::learning_rate(settings, {updates}), rate, 1e-15)
        << static_cast<int>(schedule) << " at " << updates;
  };
  using enum optim::Decay;
  for (const optim::Decay schedule : {constant, linear, cosine, inverse_square_root}) {
    expect(schedule, 0, 0);
    expect(schedule, 3, 6e-4);
    expect(schedule, 51, schedule == constant ? 1e-3 : 1e-4);
  }
  expect(linear, 21, 6.8e-4);
  expect(cosine, 21, 0.0007472670160550848);
  expect(inverse_square_root, 21, 0.0004879500364742666);
  EXPECT_EQ(optim::learning_rate({.lr = 1e-3, .schedule = cosine, .decay_steps = 50}, {}), 1e-3);
}

TEST(MemoryPlan, BuffersThatAreOpenTogetherNeverOverlap) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 50; ++trial) {
    MemoryPlan plan;
    std::vector<MemoryPlan::Slot> open;
    std::vector<std::pair<MemoryPlan::Slot, MemoryPlan::Slot>> together;
    Index total = 0;
    for (int event = 0; event < 80; ++event) {
      if (open.size() > random() % 12) {
        const auto closing = open.begin() + random() % open.size();
        plan.close(*closing);
        open.erase(closing);
        continue;
      }
      const Index bytes = 1 + random() % 9000;
      const MemoryPlan::Slot slot = plan.open(bytes);
      for (const MemoryPlan::Slot other : open) together.emplace_back(slot, other);
      open.push_back(slot);
      total += bytes;
    }
    plan.place();
    EXPECT_LT(plan.bytes(), total / 2);
    std::vector<std::byte> workspace(plan.bytes());
    for (const auto& [first, second] : together) {
      const Memory a = plan.at(first, {workspace.data(), plan.bytes()});
      const Memory b = plan.at(second, {workspace.data(), plan.bytes()});
      ASSERT_TRUE(a.data + a.size <= b.data || b.data + b.size <= a.data);
      ASSERT_LE(a.data + a.size, workspace.data() + workspace.size());
    }
  }
}

TEST(Layout, ShardsCoverEachTensorAndBeginOnItsBlocks) {
  const Plan plan(gpt2({"--model.layers=1", "--model.hidden=132", "--model.vocabulary=1001"}), 1, 0);
  const model::ParameterList& parameters = plan.model.parameters;
  for (const int ranks : {1, 2, 3, 7, 64, 500}) {
    const zero::Layout layout(parameters, ranks);
    std::vector<Index> covered(parameters.count());
    for (zero::GroupId group = 0; group < layout.group_count(); ++group) {
      for (int rank = 0; rank < ranks; ++rank) {
        layout.for_each_tensor(group, layout.shard(group, rank), [&](const zero::Segment& segment) {
          if (segment.in_tensor.empty()) return;
          EXPECT_EQ(segment.in_tensor.begin, covered[segment.parameter]);
          EXPECT_EQ(segment.in_tensor.begin % ops::kBlock, 0);
          covered[segment.parameter] = segment.in_tensor.end;
        });
      }
    }
    for (Index id = 0; id < parameters.count(); ++id) EXPECT_EQ(covered[id], parameters[id].size());
  }
}

TEST(Plan, HasTheBytesPerParameterOfItsStage) {
  constexpr double kParameters = 124'475'904;
  constexpr double kSums = 4 + 4 * (50304 + 1024) * 768 / kParameters;  // the tables' have two words
  for (const int group : {8, 2}) {
    const std::vector<double> expected = {12, 4 + 8 / 8.0, 4 + 8 / 8.0, 4.0 / group + 8 / 8.0};
    for (int stage = 0; stage <= 3; ++stage) {
      const Job job =
          gpt2({"--zero.stage=" + std::to_string(stage), "--zero.shard_ranks=" + std::to_string(group)});
      const Plan plan(job, 8, 5);
      ASSERT_EQ(plan.model.parameters.elements(), kParameters);
      const MemoryUse memory = plan.memory();
      const Index inboxes =
          plan.sharding.inbox_bytes(zero::Level::group) + plan.sharding.inbox_bytes(zero::Level::replicas);
      EXPECT_NEAR((memory.weights + memory.moments + memory.gradient_sums - inboxes) / kParameters,
                  expected[stage] + kSums / group, 0.02);
    }
  }
}

TEST(Plan, SixteenBitsHalveActivationsAndWorkingWeights) {
  const auto memory = [](const std::string& precision) {
    return Plan(gpt2({"--train.precision=" + precision, "--train.micro_batch=8", "--train.global_batch=512"}),
                64, 5)
        .memory();
  };
  const MemoryUse wide = memory("fp32");
  for (const char* precision : {"bf16", "fp16"}) {
    EXPECT_LT(memory(precision).workspace, 0.56 * wide.workspace);
    EXPECT_LT(memory(precision).weights, 0.53 * wide.weights);
  }
}

TEST(Plan, OnlyACpusRowsArePaddedToAnOddNumberOfLines) {
  const auto row_bytes = [](ops::Target target) {
    const Plan plan(gpt2({"--train.precision=bf16"}), 1, 0, target);
    return plan.model.units.front()->footprint().output / 1024;
  };
  EXPECT_EQ(row_bytes(ops::Target::cpu), 2 * 768 + 64);
  EXPECT_EQ(row_bytes(ops::Target::gpu), 2 * 768);
}

TEST(Plan, ActivationsGrowLinearlyAndRecomputationShrinksThem) {
  const auto workspace = [](Index sequence, const std::string& recompute) {
    const Job job = gpt2({"--model.sequence=" + std::to_string(sequence), "--train.recompute=" + recompute,
                          "--train.global_batch=1"});
    return static_cast<double>(Plan(job, 1, 0).memory().workspace);
  };
  EXPECT_NEAR(workspace(65536, "none") / workspace(16384, "none"), 4, 0.1);
  EXPECT_LT(workspace(16384, "full"), workspace(16384, "none") / 3);
}

}  // namespace
}  // namespace lockstep::plan

#include <gmock/gmock.h>

#include <random>

#include "core/error.hpp"
#include "forecast/bounds.hpp"
#include "forecast/search.hpp"
#include "forecast/thread_efficiency.hpp"
#include "input/parameters.hpp"
#include "plan/fit.hpp"
#include "support/process.hpp"
#include "support/scratch.hpp"

namespace lockstep::forecast {
namespace {

using testing::operator+;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Job job_to_plan(const testing::Words& overrides = {}) {
  const std::string path = LOCKSTEP_SOURCE_DIR "/inputs/small.ini";
  return input::Parameters(input::read_parameter_file(path), path, overrides).job();
}

Rates usual_rates(const Cluster& cluster) {
  Rates rates;
  assume_the_rest(rates, Precision::fp32, cluster);
  return rates;
}

// Only products take any time.
Rates ideal_rates() {
  Rates rates;
  for (const RateKind& kind : rate_kinds())
    (rates.*kind.rate).value = kind.unit == Unit::latency ? 1e-20 : 1e20;
  rates.flops.value = 1e6;
  return rates;
}

double bytes_on(Channel channel, const Job& job, const Cluster& cluster) {
  return make_forecast(job, cluster, usual_rates(cluster)).step.bytes[static_cast<int>(channel)] *
         cluster.ranks_per_node;
}

TEST(ThreadEfficiency, FollowsTheTasksOfEachKernel) {
  const auto shape = [](Index rows, Index cols) {
    return Tensor{nullptr, Precision::fp32, rows, cols, cols};
  };
  const auto square = [&](Index side) {
    return ops::Product{ops::plain(shape(side, side)), ops::transposed(shape(side, side)), shape(side, side)};
  };
  const ops::Attention one_head{.sequence = 256, .heads = 1, .out = shape(256, 64)};
  EXPECT_EQ(thread_efficiency(square(100), 1), 1);
  EXPECT_EQ(thread_efficiency(one_head, 1), 1);
  EXPECT_GT(thread_efficiency(square(4096), 64), 0.9);
  EXPECT_LT(thread_efficiency(square(64), 64), 11.0 / 64);  // it has 11 tiles
  EXPECT_EQ(thread_efficiency(one_head, 64), 2.0 / 64);     // the last of four strips is half of the work
  EXPECT_EQ(thread_efficiency(65 * ops::kNormChunkRows, 64), 65.0 / 128);

  const Rates rates = ideal_rates();
  const auto seconds = [&](int threads) {
    return make_forecast(job_to_plan(), {1, 1, threads}, rates).step.total();
  };
  EXPECT_GT(seconds(128), 1.1 * seconds(1));
}

TEST(Traffic, OfANodeIsTheSameIfTheLastOneIsNotFull) {
  const Job job = job_to_plan({"--train.global_batch=96", "--train.micro_batch=1"});
  EXPECT_NEAR(bytes_on(Channel::network, job, {12, 8}) / bytes_on(Channel::network, job, {16, 8}), 1, 0.02);
}

TEST(ShardRanks, StayOneNodeIfMoreWouldLeaveNoRoomEither) {
  const Cluster cluster{16, 8};
  const Job job = job_to_plan({"--train.global_batch=16", "--train.micro_batch=1"});
  const Index peak = make_forecast(job, cluster, usual_rates(cluster)).peak_bytes;
  EXPECT_EQ(make_forecast(job, cluster, usual_rates(cluster), peak).plan->sharding.settings().shard_ranks, 8);
}

TEST(Rates, AreReadAsPeopleWriteThem) {
  for (const char* text : {"25G", "25GB/s", "25 GB", "200Gb/s", "200Gbit", "2.5e10", "25000M"})
    EXPECT_EQ(parse_rate(text, Unit::bandwidth), 25e9) << text;
  EXPECT_EQ(parse_rate("1GiB/s", Unit::bandwidth), 1 << 30);
  EXPECT_EQ(parse_rate("400TFLOP/s", Unit::flops), 4e14);
  EXPECT_EQ(parse_rate("2us", Unit::latency), 2e-6);
  for (const char* text : {"", "25", "-25G", "G", "25X", "25GG", "nan", "inf", "1e300T", "2us"})
    EXPECT_EQ(parse_rate(text, Unit::bandwidth), std::nullopt) << text;
  EXPECT_EQ(parse_rate("2", Unit::latency), std::nullopt);
}

TEST(Rates, ComeFromTheOptionsThenTheCheckThenACommonMachine) {
  const testing::Scratch scratch;
  write_rates(scratch / "new/rates.json",
              {"a processor",
               {2, 2, 4},
               {{Precision::bf16, {.flops = {8e11}, .memory_bandwidth = {5e10}, .disk_bandwidth = {1e9}}}}});
  Rates rates{.disk_bandwidth = {3e9, Rate::Source::flag}};
  const Cluster cluster{16, 8, 1};
  take_measured(rates, read_rates(scratch / "new/rates.json", cluster.target), Precision::bf16, cluster,
                Rate::Source::check);
  assume_the_rest(rates, Precision::bf16, cluster);
  EXPECT_THAT(rates.disk_bandwidth, ::testing::FieldsAre(3e9, Rate::Source::flag));
  EXPECT_THAT(rates.flops, ::testing::FieldsAre(2e11, Rate::Source::check));
  EXPECT_THAT(rates.memory_bandwidth, ::testing::FieldsAre(5e10, Rate::Source::check));
  EXPECT_EQ(rates.attention_flops.source, Rate::Source::derived);
  EXPECT_EQ(rates.network_bandwidth.source, Rate::Source::assumed);
}

TEST(Rates, ADamagedFileIsRefused) {
  const testing::Scratch scratch;
  const std::string start = R"({"device": "", "gpu": false, "ranks": 1, "ranks-per-node": 1, )";
  for (const std::string& text :
       {std::string(), std::string("[]"), std::string(50'000, '['), start, start + R"("threads": 0})",
        start + R"("threads": 1, "flops-fp32": "fast"})", start + R"("threads": 1, "link-latency": -1})"}) {
    EXPECT_THAT([&] { read_rates(scratch.write("rates.json", text), ops::Target::cpu); },
                ThrowsMessage<InputError>(HasSubstr("`lockstep check` writes such a file")));
  }
}

TEST(Forecast, CountsTheModelsProducts) {
  const auto flops = [](const testing::Words& overrides, int ranks) {
    const Cost step = make_forecast(job_to_plan(overrides), {ranks, ranks, 1}, ideal_rates()).step;
    return (step[Part::forward] + step[Part::backward]) * 1e6;
  };
  const double layers = 6.0 * 2048 * 4 * 12 * 256 * 256;
  const double whole = layers + 6.0 * 2048 * 8192 * 256;
  EXPECT_NEAR(flops({}, 1) / whole, 1, 1e-6);
  EXPECT_NEAR(flops({}, 2) / whole, 0.5, 1e-6);
  EXPECT_NEAR(flops({"--parallel.tensor=2"}, 2) / whole, 0.5, 1e-6);
  // The third micro-batch has a round to itself.
  EXPECT_NEAR(flops({"--train.global_batch=12"}, 2) / whole, 1, 1e-6);
  // Two thirds of a layer's forward pass are needed again.
  EXPECT_NEAR(flops({"--train.recompute=full"}, 1) / (whole + layers * 2 / 9), 1, 1e-6);
}

TEST(Forecast, HasThePipelinesBubble) {
  for (const int rounds : {1, 2, 4, 16}) {
    const auto seconds = [&](int stages) {
      const Job job = job_to_plan({"--model.layers=12", "--model.vocabulary=2", "--train.micro_batch=1",
                                   fmt::format("--train.global_batch={}", rounds),
                                   fmt::format("--parallel.pipeline={}", stages)});
      return make_forecast(job, {stages, stages, 1}, ideal_rates()).step.total();
    };
    for (const int stages : {2, 6})
      EXPECT_NEAR(seconds(stages) / seconds(1) * stages * rounds / (rounds + stages - 1), 1, 0.01);
  }
}

// The bytes for each parameter are those of docs/communication.md.
TEST(Forecast, HasTheTrafficOfEachStage) {
  const auto sent = [](const testing::Words& overrides, int ranks_per_node) {
    const Job job =
        job_to_plan(overrides + testing::Words{"--train.micro_batch=1", "--train.global_batch=512"});
    const double parameters = plan::Plan(job, 1, 0).model.parameters.elements();
    const Cluster cluster{64 * ranks_per_node, ranks_per_node, 1};
    return bytes_on(Channel::network, job, cluster) / parameters;
  };
  constexpr double kSums = 4 + 4 * 0.4;  // that much of the model is tables
  EXPECT_NEAR(sent({}, 1), kSums + 4, 0.3);
  EXPECT_NEAR(sent({"--train.precision=bf16"}, 2), kSums + 2, 0.3);
  EXPECT_NEAR(sent({"--zero.stage=3"}, 2), kSums + 4, 0.3);
  EXPECT_NEAR(sent({"--zero.stage=3", "--zero.shard_ranks=128"}, 2), 4 * (kSums + 8), 1);
}

TEST(Timeline, QueuesShareAChannelAndWaitForKernels) {
  Transfer transfer;
  transfer[Channel::network] = {1, 4};
  Timeline timeline;
  const Request first = timeline.start(Part::gather, Queue::replicas, transfer);
  const Request second = timeline.start(Part::gather, Queue::replicas, transfer);
  timeline.start(Part::gather, Queue::group, transfer);
  timeline.compute(Part::forward, 1);
  timeline.wait(Part::gather, first);
  timeline.wait(Part::reduce, second);
  transfer.kernels = 4;
  const Request in_pieces = timeline.start(Part::update, Queue::replicas, transfer);
  timeline.compute(Part::forward, 100);
  timeline.wait(Part::update, in_pieces);
  const Cost cost = timeline.take_cost();
  EXPECT_DOUBLE_EQ(cost[Part::gather], 7);
  EXPECT_DOUBLE_EQ(cost[Part::reduce], 4);
  EXPECT_DOUBLE_EQ(cost[Part::update], 3);
}

TEST(Forecast, TakesTheSmallestShardGroupThatLeavesRoom) {
  const Cluster cluster{16, 2, 1};
  const auto forecast = [&](testing::Words keys, std::optional<Index> room = {}) {
    keys = keys + testing::Words{"--zero.stage=3", "--model.hidden=1024", "--model.layers=24",
                                 "--train.micro_batch=1", "--train.global_batch=32"};
    return make_forecast(job_to_plan(keys), cluster, usual_rates(cluster), room);
  };
  const auto chosen = [&](std::optional<Index> room) {
    return forecast({}, room).plan->sharding.settings().shard_ranks;
  };
  const Index with_four = forecast({"--zero.shard_ranks=4"}).peak_bytes;
  EXPECT_EQ(chosen({}), 2);
  EXPECT_EQ(chosen(with_four * 111 / 100), 4);
  EXPECT_GT(chosen(with_four), 4);
  EXPECT_EQ(chosen(1), 16);
}

TEST(Forecast, HasTheDiskTrafficOfTheSharding) {
  for (const char* stage : {"--zero.stage=2", "--zero.stage=3"}) {
    const Job job =
        job_to_plan({stage, "--zero.offload=nvme", "--zero.offload_path=.", "--train.micro_batch=2"});
    const plan::Plan plan(job, 1, 0);
    const zero::TierBytes disk = plan.sharding.bytes_in(zero::Tier::disk);
    // Each round reads the weights for both passes, and reads and writes the sums, but the first reads none.
    const Index in_passes =
        2 * plan.batch_plan.rounds() * (disk.weights + disk.gradient_sums) - disk.gradient_sums;
    EXPECT_NEAR(bytes_on(Channel::disk, job, {1, 1, 1}) / (in_passes + plan.sharding.disk_bytes_in_update()),
                1, 0.05);
  }
}

TEST(Forecast, FindsTheLargestRankWithoutPlanningAll) {
  std::mt19937 random(9);
  for (int trial = 0; trial < 12; ++trial) {
    const int tensor = 1 + random() % 2;
    const int pipeline = 1 + random() % 6;
    const Cluster cluster{static_cast<int>(tensor * pipeline * (1 + random() % 3)), 2, 1};
    const Job job = job_to_plan(
        {fmt::format("--parallel.tensor={}", tensor), fmt::format("--parallel.pipeline={}", pipeline),
         fmt::format("--model.layers={}", 6 + random() % 9), fmt::format("--zero.stage={}", random() % 4),
         fmt::format("--train.recompute={}", random() % 2 == 0 ? "none" : "full"), "--model.vocabulary=1001",
         "--train.micro_batch=1", "--zero.shard_ranks=1"});
    Index largest = 0;
    for (int rank = 0; rank < cluster.ranks; ++rank)
      largest =
          std::max(largest, plan::peak_bytes(plan::Plan(job, {cluster.ranks, 2}, rank, cluster.target), 1));
    EXPECT_NEAR(1.0 * make_forecast(job, cluster, usual_rates(cluster)).peak_bytes / largest, 1, 0.02)
        << trial;
  }
}

TEST(Search, SkipsNothingThatCouldWin) {
  const Cluster cluster{4, 2, 8};
  const Rates rates = usual_rates(cluster);
  const Job job = job_to_plan({"--model.layers=6", "--model.vocabulary=3000", "--zero.shard_ranks=4"});
  constexpr Index kRoom = Index{119} << 20;
  Bounds bounds(cluster, rates);
  double fastest = 1e9;
  for (const Job& layout : layouts_of(job, cluster, {}, "/tmp")) {
    const Forecast forecast = make_forecast(layout, cluster, rates);
    const Bounds::Least least = bounds.of(layout, cluster.ranks).value();
    EXPECT_LE(least.bytes, forecast.peak_bytes);
    EXPECT_LE(least.seconds, 1.01 * forecast.step.total());
    if (forecast.peak_bytes <= kRoom) fastest = std::min(fastest, forecast.step.total());
  }
  const Fitting fitting = find_layouts(job, cluster, rates, {kRoom, {}, "/tmp"});
  ASSERT_EQ(fitting.layouts.size(), 10);
  EXPECT_EQ(fitting.layouts.front().seconds, fastest);
  EXPECT_TRUE(std::ranges::is_sorted(fitting.layouts, {}, &Fitting::Layout::seconds));
  EXPECT_LE(std::ranges::max(fitting.layouts, {}, &Fitting::Layout::peak_bytes).peak_bytes, kRoom);
}

TEST(Search, BoundsHoldWhereMuchIsFrozen) {
  const Cluster cluster{4, 2, 8};
  const Rates rates = usual_rates(cluster);
  for (const std::string frozen : {"embedding,layers.[0-4]", "embedding,*.weight"}) {
    Bounds bounds(cluster, rates);
    const Job job = job_to_plan({"--model.layers=6", "--model.vocabulary=3000", "--model.freeze=" + frozen});
    for (const Job& layout : layouts_of(job, cluster, {}, "/tmp")) {
      const Forecast forecast = make_forecast(layout, cluster, rates);
      const Bounds::Least least = bounds.of(layout, cluster.ranks).value();
      EXPECT_LE(least.bytes, forecast.peak_bytes) << frozen;
      EXPECT_LE(least.seconds, 1.01 * forecast.step.total()) << frozen;
    }
  }
}

TEST(Search, BoundsHoldForExpertsOverSeveralNodes) {
  const Cluster cluster{8, 2, 8};
  const Rates rates = usual_rates(cluster);
  Bounds bounds(cluster, rates);
  const Job job = job_to_plan({"--model.experts=8", "--model.layers=2"});
  for (const Job& layout : layouts_of(job, cluster, {"train.recompute"}, "/tmp")) {
    const std::optional<Bounds::Least> least = bounds.of(layout, cluster.ranks);
    if (!least) continue;
    const Forecast forecast = make_forecast(layout, cluster, rates);
    EXPECT_LE(least->bytes, forecast.peak_bytes) << layout.parallel.expert;
    EXPECT_LE(least->seconds, 1.01 * forecast.step.total()) << layout.parallel.expert;
  }
}

TEST(Search, TellsAJobThatDoesNotFitWhatWould) {
  const Job job = job_to_plan({"--model.hidden=1024", "--train.micro_batch=1"});
  const auto advice = [&](Index mebibytes) { return what_would_fit(job, {2, 2, 1}, mebibytes << 20); };
  EXPECT_THAT(advice(580), ::testing::StartsWith("it would fit with "));
  EXPECT_THAT(advice(330), ::testing::StartsWith("it would fit on 4 ranks, 2 a node, with "));
  EXPECT_THAT(advice(10), ::testing::StartsWith("put fewer ranks on a node"));
}

}  // namespace
}  // namespace lockstep::forecast

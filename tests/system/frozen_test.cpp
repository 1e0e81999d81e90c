// Frozen parameters, through the family of tests/families/frozen.cpp.
#include <fmt/core.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>

#include "support/hdf5_file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

class Frozen : public ::testing::TestWithParam<int> {
 protected:
  Frozen() { std::filesystem::create_directory(disk_); }
  ~Frozen() override { std::filesystem::remove(disk_); }

  void train(const std::string& dir, const Words& words, int ranks = 0) const {
    const Words command = {std::string(LOCKSTEP_PROGRAM) + "-frozen",
                           "train",
                           "tiny.ini",
                           "--run.dir=" + dir,
                           "--model.family=frozen",
                           fmt::format("--model.frozen_set={}", GetParam())};
    const Outcome outcome =
        Process(command + kBrief + words, {.ranks = ranks, .directory = run_.scratch().path()}).wait();
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  Hdf5File newest(const std::string& dir) const { return Hdf5File(run_.checkpoints(dir).back()); }
  Words nvme() const {
    return {"--zero.offload=nvme", "--zero.offload_path=" + disk_.string(), "--zero.offload_piece=4096"};
  }

  inline static const Words kBrief = {"--model.sequence=12", "--train.steps=4"};
  const TinyRun run_;
  // Beside the program, since /tmp may be kept in memory.
  const std::filesystem::path disk_ =
      std::filesystem::canonical(LOCKSTEP_PROGRAM).parent_path() / run_.scratch().path().filename();
};

// The first update has a rate of zero, and leaves a tenth of the gradient in the first moment.
TEST_P(Frozen, WeightsStayAndTheOthersGetTheirUsualGradients) {
  const Words first_step = {"--optimizer.clip=0", "--run.stop_after=1"};
  ASSERT_EQ(run_.train("all", kBrief + first_step).status, 0);
  train("first", first_step);
  train("last", {});
  const Hdf5File all = newest("all"), first = newest("first"), last = newest("last");
  const Words trained = last.names_in("optimizer/first_moment");
  ASSERT_EQ(last.names_in("weights"), all.names_in("weights"));
  EXPECT_EQ(trained.size(), GetParam() == 0 ? 8U : 13U);
  for (const std::string& name : all.names_in("weights")) {
    const bool is_trained = std::ranges::count(trained, name) > 0;
    EXPECT_EQ(last.floats("weights/" + name) != all.floats("weights/" + name), is_trained) << name;
    if (!is_trained) continue;
    // Without its weight's product, a bias's gradient is added up in another order.
    const float error = GetParam() == 0 && name == "layers.1.attention.qkv.bias" ? 1e-8F : 0;
    const std::string moment = "optimizer/first_moment/" + name;
    EXPECT_THAT(first.floats(moment), Pointwise(FloatNear(error), all.floats(moment))) << name;
  }
}

TEST_P(Frozen, HasTheSameBitsOnAnyLayoutAndAfterAStop) {
  const std::vector<std::pair<int, Words>> layouts = {{2, {"--zero.stage=0"}},
                                                      {3, {"--zero.stage=2", "--train.recompute=full"}},
                                                      {2, {"--zero.stage=3"}},
                                                      {2, {"--zero.stage=3", "--run.shared_memory=false"}},
                                                      {2, Words{"--zero.stage=3"} + nvme()}};
  for (const std::string precision : {"fp32", "bf16"}) {
    const Words common = {"--train.precision=" + precision};
    train(precision, common);
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      // Each layout resumes what the one before has saved.
      const std::string dir = fmt::format("{}-{}", precision, i);
      const auto& [ranks, words] = layouts[i];
      const auto& [next_ranks, next_words] = layouts[(i + 1) % layouts.size()];
      train(dir, common + words + Words{"--run.stop_after=2"}, ranks);
      train(dir, common + next_words, next_ranks);
      EXPECT_EQ(run_.difference(precision, dir), "") << fmt::to_string(fmt::join(words, " "));
    }
  }
}

TEST_P(Frozen, SplitsLikeAnyOtherModel) {
  // A table that two stages share is added up in another order.
  const Words untied = {"--model.tied=false"};
  train("untied", untied);
  for (const int stages : {2, 4}) {
    const std::string dir = fmt::format("stages-{}", stages);
    train(dir, untied + Words{fmt::format("--parallel.pipeline={}", stages), "--zero.stage=3"}, 4);
    EXPECT_EQ(run_.difference("untied", dir), "") << stages;
  }
  train("whole", {});
  train("split", {"--parallel.pipeline=2", "--parallel.tensor=2"}, 4);
  EXPECT_LT(run_.distance("whole", "split"), 1e-4);
}

TEST_P(Frozen, StayUnderEveryKindOfUpdate) {
  train("first", {"--run.stop_after=1"});
  train("lamb", {"--optimizer.type=lamb"}, 2);
  train("signs", {"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2", "--zero.stage=0"}, 2);
  const Hdf5File first = newest("first");
  const Words trained = first.names_in("optimizer/first_moment");
  EXPECT_EQ(newest("signs").names_in("optimizer/worker_error"), trained);
  for (const char* dir : {"lamb", "signs"}) {
    for (const std::string& name : first.names_in("weights")) {
      EXPECT_EQ(newest(dir).floats("weights/" + name) != first.floats("weights/" + name),
                std::ranges::count(trained, name) > 0)
          << dir << ", " << name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, Frozen, ::testing::Values(0, 1));

}  // namespace
}  // namespace lockstep::testing

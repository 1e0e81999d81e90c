#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

struct ShardCase {
  int ranks;
  int nodes;  // to which MPICH deals the ranks in turn. Other libraries keep them on one.
  int stage;
  int shard_ranks;  // 0: unset
  Words more;
};

class ShardGroups : public ::testing::Test {
 protected:
  ~ShardGroups() override { std::filesystem::remove(disk_); }

  Outcome train(const std::string& dir, const ShardCase& layout, const Words& words) const {
    Words all = Words{"--model.sequence=8", "--train.steps=3", "--train.eval_every=3",
                      "--train.global_batch=18", fmt::format("--zero.stage={}", layout.stage)} +
                words + layout.more;
    if (layout.shard_ranks > 0) all.push_back(fmt::format("--zero.shard_ranks={}", layout.shard_ranks));
    return run_.train(
        dir, all,
        {.ranks = layout.ranks, .environment = {fmt::format("MPIR_CVAR_NUM_CLIQUES={}", layout.nodes)}});
  }

  // Of the first.
  void expect_same_bits(const std::vector<ShardCase>& cases, const Words& words = {}) const {
    for (int number = 0; const ShardCase& layout : cases) {
      const std::string dir = std::to_string(number++);
      const Outcome outcome = train(dir, layout, words);
      ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
      EXPECT_EQ(run_.difference("0", dir), "") << dir;
    }
  }

  Words nvme() const {
    return {"--zero.offload=nvme", "--zero.offload_path=" + disk_.string(), "--zero.offload_piece=4096"};
  }

  TinyRun run_;
  // Beside the program, since /tmp may be kept in memory.
  const std::filesystem::path disk_ =
      std::filesystem::canonical(LOCKSTEP_PROGRAM).parent_path() / run_.scratch().path().filename();
};

TEST_F(ShardGroups, ChangeNoBitOnEvenNodes) {
  expect_same_bits({{1, 1, 0, 0},
                    {4, 2, 3, 0},
                    {4, 1, 3, 2},
                    {3, 1, 0, 1},
                    {8, 4, 3, 4},
                    {8, 4, 0, 4},
                    {6, 3, 2, 3},
                    {6, 3, 1, 0, {"--zero.reduce_depth=0", "--zero.prefetch_depth=0"}}});
}

TEST_F(ShardGroups, ChangeNoBitOnUnevenNodes) {
  expect_same_bits(
      {{1, 1, 0, 0}, {5, 2, 3, 0}, {5, 2, 0, 0}, {5, 2, 3, 5}, {7, 3, 2, 0}, {7, 4, 3, 7}, {7, 4, 1, 7}},
      {"--train.precision=bf16"});
}

TEST_F(ShardGroups, ChangeNoBitInOneRoundOrWithAdapters) {
  expect_same_bits({{1, 1, 0, 0}, {4, 2, 3, 0}, {5, 2, 2, 0}, {4, 4, 3, 2}, {4, 1, 2, 2}},
                   {"--train.global_batch=6", "--lora.rank=2"});
}

TEST_F(ShardGroups, ChangeNoBitOfMuon) {
  expect_same_bits({{1, 1, 0, 0}, {8, 4, 3, 4}, {5, 2, 0, 0}, {4, 2, 3, 2, nvme()}, {2, 1, 0, 0, nvme()}},
                   {"--optimizer.type=muon", "--train.precision=bf16"});
}

TEST_F(ShardGroups, ChangeNoBitWithOffload) {
  expect_same_bits(
      {{1, 1, 0, 0}, {4, 2, 3, 2, nvme()}, {4, 4, 3, 2, nvme()}, {3, 2, 3, 0, nvme()}, {3, 2, 0, 0, nvme()}},
      {"--optimizer.type=lamb"});
}

// At this size the layers are padded to equal shards, and the tables are not.
TEST_F(ShardGroups, ChangeNoBitOnTheGpusRoute) {
  expect_same_bits(
      {{1, 1, 0, 0}, {4, 1, 3, 2}, {3, 1, 2, 1}, {6, 1, 0, 3}, {4, 1, 3, 2, {"--zero.offload_weights=cpu"}}},
      {"--gpu=rehearse", "--model.hidden=192", "--model.layers=1", "--train.steps=2",
       "--train.global_batch=10"});
}

// The two stages lie differently on three nodes, and share a tied table.
TEST_F(ShardGroups, ChangeNoBitOfASplitModel) {
  expect_same_bits({{2, 1, 2, 0}, {6, 3, 3, 0}, {8, 3, 2, 0}, {4, 1, 3, 1}}, {"--parallel.pipeline=2"});
}

TEST_F(ShardGroups, MayChangeAtEveryRestart) {
  ASSERT_EQ(train("unbroken", {1, 1, 2, 0}, {}).status, 0);
  EXPECT_THAT(train("broken", {4, 1, 3, 2}, {"--run.stop_after=1"}).out,
              HasSubstr("2 shard groups of 2 ranks"));
  ASSERT_EQ(train("broken", {5, 2, 0, 0}, {"--run.stop_after=2"}).status, 0);
  ASSERT_EQ(train("broken", {3, 3, 3, 3}, {}).status, 0);
  EXPECT_EQ(run_.difference("unbroken", "broken"), "");
}

TEST_F(ShardGroups, MustDivideTheRanks) {
  const Outcome outcome = train("refused", {4, 1, 2, 3}, {});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("does not divide the 4 data-parallel ranks; use one of 1, 2, 4"));
}

}  // namespace
}  // namespace lockstep::testing

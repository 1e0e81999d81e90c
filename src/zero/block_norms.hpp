#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "comm/axes.hpp"
#include "ops/device.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Each trained tensor's squared norm, with the same bits on any number of data ranks: a rank's kernels write
// the sum of squares of each block in its shards, and all ranks add all of those in the order of the blocks,
// and then over the ranks that split the model.
class BlockNorms {
 public:
  // Collective. The arguments must outlive it. `tier` is where the sums are formed.
  BlockNorms(const char* label, const comm::Axes& axes, const Layout& layout, Tier tier = Tier::device);

  // Where the sums go: for this rank's shard of a group, or for whole blocks of a tensor in that shard.
  Vector<float> squares_of(GroupId group) { return squares().slice(groups_[group]); }
  Vector<float> squares_of(const Segment& segment);

  // Collective. By ParameterId. A rank that has written no sums counts as zeros.
  std::span<const double> all_reduce(std::string_view awaited, bool has_written = true);
  double of(ParameterId id) const { return squared_norms_[id]; }

 private:
  Vector<float> squares() {
    return tier_ == Tier::host ? Vector<float>{my_squares_.data(), blocks_per_rank_}
                               : vector_of<float>(squares_.memory());
  }
  Index number_blocks();

  const comm::Axes& axes_;
  const Layout& layout_;
  Tier tier_;
  std::vector<Range> groups_;   // among this rank's blocks
  std::vector<Index> origins_;  // where each tensor's first block would lie among them
  Index blocks_per_rank_;       // the most that any rank has
  ops::Allocation squares_;
  std::vector<float> my_squares_;
  std::vector<float> all_squares_;  // [ranks, blocks_per_rank_]
  std::vector<double> squared_norms_;
};

}  // namespace lockstep::zero

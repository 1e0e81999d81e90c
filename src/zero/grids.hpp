#pragma once

#include <deque>
#include <span>
#include <vector>

#include "comm/axes.hpp"
#include "ops/integer_sum.hpp"
#include "store/sharded_state.hpp"
#include "zero/shard_groups.hpp"

namespace lockstep::zero {

// The grids to which gradients are rounded (ops/integer_sum.hpp), and the history of bounds that they follow.
// Both depend on the terms alone. A rank has the grids of its rail's blocks, and each rank of a rail keeps
// the history of a share of those. Expert-parallel ranks have other experts, so those blocks are shared out
// among the replicas alone. All calls that change it are collective.
class Grids {
 public:
  // The arguments must outlive it.
  Grids(const comm::Axes& axes, const ShardGroups& groups, const Sharding& sharding,
        const ops::Kernels& kernels);
  Grids(const Grids&) = delete;

  // Before each pass over a step's `terms` micro-batches.
  void begin_step(Index terms, double loss_scale);
  // After that, fills in the grids and bounds of a segment of this rank's rail.
  void acquire();
  void describe(const Segment& segment, ops::RoundedSum& sum) const;
  // All those bounds of a group, as doubles.
  Memory bounds_of(GroupId group) const;

  // After the pass: what this rank's share has come to, by ParameterId. The caller adds up all ranks'
  // surveys.
  std::span<ops::Survey> survey();
  // Then: whether the sums stand. If not, the step must run again, on the grids that its bounds have shown.
  bool accept_or_refine();
  // Unless the step is skipped. Only this changes what is saved.
  void remember();

  void add_saved_state(store::ShardedState& tensors) const;

 private:
  // A tensor's blocks in a checkpoint. Where tensor ranks cut them, those of the model's parts follow each
  // other.
  struct Saved {
    Index before = 0, count = 0;
  };

  // The blocks that this rank has in common with some others: the experts', or all the rest.
  struct Blocks {
    Blocks(const Sharding& sharding, bool are_experts);
    Blocks(const Blocks&) = delete;

    // Those whose history this rank keeps.
    Range mine() const { return shift(shards.range(Placement::sharded), -shards.range(all).begin); }
    Piece piece_of_expected() const { return {expected.memory().data, shards.range(all)}; }
    Vector<float> my_expected() const { return piece_of_expected().floats(shards.range(Placement::sharded)); }

    Placement all;
    BlockNumbers numbers;
    Index share;  // the blocks of each of those ranks, with padding
    Shards shards, shards_of_doubles;
    ops::Allocation history, expected, bounds;
    ops::Allocation device_tensors;
    Gather arriving;
  };

  const Blocks& blocks_of(ParameterId id) const {
    return sharding_.is_expert_parallel(sharding_.layout().parameters()[id]) ? blocks_.back()
                                                                             : blocks_.front();
  }
  void find_saved_places(const comm::Axes& axes);
  ops::Bounds my_bounds(const Blocks& blocks) const;
  void pool_experts();
  void revise(const Blocks& blocks, ops::Revision revision);

  const ShardGroups& groups_;
  const Sharding& sharding_;
  const ops::Kernels& kernels_;
  std::deque<Blocks> blocks_;
  std::vector<Saved> saved_;
  ops::Allocation device_surveys_, device_floors_;
  std::vector<ops::Survey> surveys_, partial_surveys_;
  std::vector<float> floors_;
  Index terms_ = 1;
  double loss_scale_ = 1;
  bool is_refined_ = false;  // for the next pass
  bool is_repeat_ = false;
};

}  // namespace lockstep::zero

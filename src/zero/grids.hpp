#pragma once

#include <span>
#include <vector>

#include "comm/axes.hpp"
#include "ops/integer_sum.hpp"
#include "store/sharded_state.hpp"
#include "zero/shard_groups.hpp"

namespace lockstep::zero {

// The grids to which gradients are rounded (ops/integer_sum.hpp), and the history of bounds that they follow.
// Both depend on the terms alone. A rank has the grids of its rail's blocks, and each rank of a rail keeps
// the history of a share of those. All calls that change it are collective.
class Grids {
 public:
  // The arguments must outlive it.
  Grids(const comm::Axes& axes, const ShardGroups& groups, const Sharding& sharding,
        const ops::Kernels& kernels);
  Grids(const Grids&) = delete;

  // Before each pass over a step's `terms` micro-batches.
  void begin_step(Index terms, double loss_scale);
  // After that, fills in the grids and bounds of a segment of this rank's rail.
  void acquire() { arriving_.wait("the gradient's grids"); }
  void describe(const Segment& segment, ops::RoundedSum& sum) const;

  // After the pass: what this rank's share has come to, by ParameterId. The caller adds up all ranks'
  // surveys.
  std::span<ops::Survey> survey();
  // Then: whether the sums stand. If not, the step must run again, on the grids that its bounds have shown.
  bool accept_or_refine();
  // Unless the step is skipped. Only this changes what is saved.
  void remember();

  void add_saved_state(store::ShardedState& tensors) const;

 private:
  // A tensor's blocks in a checkpoint, where those of the model's parts follow each other.
  struct Saved {
    Index before = 0, count = 0;
  };

  // Among the rail's blocks, those whose history this rank keeps.
  Range mine() const {
    return shift(shards_.range(Placement::sharded), -shards_.range(Placement::node_sharded).begin);
  }
  Piece piece_of_expected() const {
    return {expected_.memory().data, shards_.range(Placement::node_sharded)};
  }
  Vector<float> my_expected() const { return piece_of_expected().floats(shards_.range(Placement::sharded)); }
  ops::Bounds my_bounds() const;
  void pool_experts();
  void revise(ops::Revision revision);

  const ShardGroups& groups_;
  const Sharding& sharding_;
  const ops::Kernels& kernels_;
  BlockNumbers numbers_;  // of the rail
  std::vector<Saved> saved_;
  Index share_;  // the blocks of each rank of the rail, with padding
  Shards shards_, shards_of_doubles_;
  ops::Allocation history_, expected_, bounds_;
  ops::Allocation device_tensors_, device_surveys_, device_floors_;
  std::vector<ops::Survey> surveys_;
  std::vector<float> floors_;
  Gather arriving_;
  Index terms_ = 1;
  double loss_scale_ = 1;
  bool is_refined_ = false;  // for the next pass
  bool is_repeat_ = false;
};

}  // namespace lockstep::zero

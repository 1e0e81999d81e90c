#pragma once

#include <vector>

#include "optim/newton_schulz.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Which rank orthogonalises each of Muon's matrices, and when. It needs neither the other ranks nor the
// memory.
//
// The ranks of a pipeline stage work in turns, each on at most one matrix. They take as many layers at a time
// as there are ranks, so a rank's shards of those are one layer's worth, and the matrices come in the order
// of their work, so those of a turn are alike.
class MuonPlan {
 public:
  // One linear map in a parameter.
  struct Map {
    GroupId group;
    Index rows, cols;
    // What this tensor rank has of it: some rows or some columns, which lie in the group without gaps.
    Index held_rows, held_cols;
    Index first;

    Range in_group() const { return {first, first + held_rows * held_cols}; }
    bool is_cut() const { return in_group().size() < rows * cols; }
  };
  struct Place {
    int data, tensor;
  };
  struct Turn {
    std::vector<Map> maps;
    int data_ranks;
    int tensor_ranks;  // that share each map; if 1, each tensor rank has a turn of its own

    // Where there are fewer maps than ranks, they are spread over the nodes.
    Place owner(Index map) const;
  };
  struct Batch {
    std::vector<GroupId> groups;
    bool is_expert_parallel;  // then its data ranks are only those that have the same experts
    std::vector<Turn> turns;
  };
  // The workspace during a turn.
  struct Buffers {
    Tensor shards;  // [1, any]: this rank's, of the batch's groups, one after the other
    Tensor parts;   // [1, any]: this tensor rank's, of the maps that it and its tensor peers own
    Memory iteration;
  };

  // `sharding` must outlive it.
  MuonPlan(const Sharding& sharding, const optim::Orthogonalisation& settings, int tensor_ranks,
           ops::Target target);

  const Sharding& sharding() const { return sharding_; }
  // There are none unless the optimizer is Muon.
  const std::vector<Batch>& batches() const { return batches_; }
  Range shard(GroupId group) const {
    return sharding_.range(Placement::sharded, group, Members::orthogonalised);
  }
  Precision precision() const { return shape_.precision; }

  Index workspace_bytes() const;
  Buffers buffers(Memory workspace) const;
  optim::NewtonSchulz iteration(const Map& map, Memory memory) const;

 private:
  std::vector<Map> maps_in(const std::vector<GroupId>& groups) const;
  void add_batch(Batch batch, int data_ranks, int tensor_ranks);
  Buffers buffers(model::Arena& arena) const;

  const Sharding& sharding_;
  optim::Orthogonalisation settings_;
  model::BatchShape shape_;
  std::vector<Batch> batches_;
  // The most that each of the Buffers holds: elements, elements and bytes.
  Index shards_ = 0, parts_ = 0, iteration_ = 0;
};

}  // namespace lockstep::zero

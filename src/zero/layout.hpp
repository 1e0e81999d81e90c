#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "model/parameter.hpp"
#include "ops/operands.hpp"

namespace lockstep::zero {

using model::GroupId;
using model::ParameterId;

// The part of `range` that lies within `bounds`.
inline Range clamp(Range range, Range bounds) {
  return {std::clamp(range.begin, bounds.begin, bounds.end), std::clamp(range.end, bounds.begin, bounds.end)};
}

inline Range shift(Range range, Index distance) { return {range.begin + distance, range.end + distance}; }

// The part of one tensor that lies in some range of its group.
struct Segment {
  ParameterId parameter;
  Range in_group;
  Range in_tensor;
  Index block;  // the tensor's

  Range blocks() const { return {in_tensor.begin / block, ceil_div(in_tensor.end, block)}; }
};

// The types in which the kernels get the weights.
struct WeightTypes {
  Precision run = Precision::fp32;
  // An fp32 run's products widen a matrix of 16 bits as they read it, which is exact.
  bool kernels_widen = false;

  Precision of(const model::Parameter& parameter) const {
    if (parameter.quantised) return *parameter.quantised;
    const bool stays_as_stored = kernels_widen && run == Precision::fp32 && parameter.shape.size() == 2;
    return stays_as_stored ? parameter.stored : run;
  }
};

// A group's tensors laid end to end, and cut into one shard an owner. Shards begin a multiple of
// ops::kBlock elements into a tensor, so they cut none of its blocks, which are thus the same for any rank
// count.
//
// The model's groups keep their numbers and their trained tensors. Each one's frozen tensors make a further
// group for each type, numbered after all of those, so that gradients and moments have no room for them.
// Muon's tensors come last in their group, because they have other moments than the rest.
//
// An expert-parallel group has only this rank's experts, and all but some of its shards are empty.
class Layout {
 public:
  // A cache line or more, in every precision.
  static constexpr Index kLeastAlignment = 64;

  // `parameters` must outlive it. Tensors begin on multiples of `alignment` elements. With `pads`, a group is
  // padded until its shards are equal, as NCCL wants them, unless that would make it much larger.
  Layout(const model::ParameterList& parameters, int owners, Index alignment = kLeastAlignment,
         WeightTypes types = {}, bool pads = false, Range experts_shards = {});

  const model::ParameterList& parameters() const { return parameters_; }
  Index group_count() const { return std::ssize(groups_); }
  Index trained_groups() const { return parameters_.group_count(); }
  Range frozen_parts(GroupId group) const { return groups_[group].frozen_parts; }
  Precision weight_precision(GroupId group) const { return groups_[group].precision; }
  std::span<const ParameterId> members(GroupId group) const { return groups_[group].members; }
  bool is_expert_parallel(GroupId group) const { return groups_[group].is_expert_parallel; }
  bool is_orthogonalised(ParameterId id) const {
    return parameters_[id].optimizer_group == model::OptimizerGroup::orthogonalised;
  }

  // In elements. There are gaps between tensors, which are sent along but never read.
  Range whole(GroupId group) const { return {0, groups_[group].elements}; }
  Range orthogonalised(GroupId group) const;
  Index shard_start(GroupId group, Index shard) const;
  Range shard(GroupId group, Index number) const {
    return {shard_start(group, number), shard_start(group, number + 1)};
  }

  // Points table[id] at each of the group's tensors in `memory`, which holds the whole group.
  void bind(GroupId group, Memory memory, Precision precision, std::span<Tensor> table) const;

  // Calls visit(Segment) for each tensor of the group, with an empty segment for those outside `range`.
  template <class Visit>
  void for_each_tensor(GroupId group, Range range, const Visit& visit) const {
    for (const ParameterId id : members(group)) {
      const Range place = places_[id];
      const Range inside = clamp(place, range);
      const Index first = inside.empty() ? 0 : inside.begin - place.begin;
      visit(Segment{id, inside, {first, first + inside.size()}, parameters_[id].block});
    }
  }

 private:
  struct Group {
    Precision precision;
    bool is_expert_parallel = false;
    std::vector<ParameterId> members;
    Index elements = 0;
    Index blocks = 0;
    bool is_padded = false;
    Range frozen_parts;
  };

  Range shards_of(const Group& group) const {
    return group.is_expert_parallel ? experts_shards_ : Range{0, owners_};
  }
  void pad(Group& group);

  const model::ParameterList& parameters_;
  int owners_;
  Range experts_shards_;
  std::vector<Range> places_;  // of each tensor in its group
  std::vector<Group> groups_;
};

}  // namespace lockstep::zero

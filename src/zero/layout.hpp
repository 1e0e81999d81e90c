#pragma once

#include <algorithm>
#include <vector>

#include "comm/collectives.hpp"
#include "core/view.hpp"
#include "model/parameter.hpp"

namespace lockstep::zero {

using model::GroupId;
using model::ParameterId;

// The part of one tensor that lies in some range of its group.
struct Segment {
  ParameterId parameter;
  Range in_group;
  Range in_tensor;
};

// A group's tensors laid end to end, and cut into one shard a rank. Tensors are made of blocks of ops::kBlock
// elements, the last of them short, and shards begin where blocks do: a block is the same for any rank count.
class Layout {
 public:
  // A cache line or more, in every precision.
  static constexpr Index kLeastAlignment = 64;

  // `parameters` must outlive it. Tensors begin on multiples of `alignment` elements.
  Layout(const model::ParameterList& parameters, int ranks, Index alignment = kLeastAlignment);

  const model::ParameterList& parameters() const { return parameters_; }
  Index group_count() const { return parameters_.group_count(); }

  // In elements. There are gaps between tensors, which are sent along but never read.
  Range whole(GroupId group) const;
  Range shard(GroupId group, int rank) const;
  comm::Partition shards(GroupId group) const {
    return [this, group](int rank) { return shard(group, rank); };
  }

  // Whether their tensors have the same sizes, and so their shards.
  bool are_alike(GroupId first, GroupId second) const;

  // Points table[id] at each of the group's tensors in `memory`, which holds the whole group.
  void bind(GroupId group, Memory memory, Precision precision, std::vector<Tensor>& table) const;

  // Calls visit(Segment) for each tensor of the group, with an empty segment for those outside `range`.
  template <class Visit>
  void for_each_tensor(GroupId group, Range range, const Visit& visit) const {
    const Range members = parameters_.members(group);
    for (ParameterId id = members.begin; id < members.end; ++id) {
      const Range place = places_[id];
      const Range inside{std::clamp(place.begin, range.begin, range.end),
                         std::clamp(place.end, range.begin, range.end)};
      const Index first = inside.empty() ? 0 : inside.begin - place.begin;
      visit(Segment{id, inside, {first, first + inside.size()}});
    }
  }

 private:
  Index block_start(GroupId group, Index block) const;

  const model::ParameterList& parameters_;
  int ranks_;
  Index alignment_;
  std::vector<Range> places_;  // of each tensor in its group
  std::vector<Index> blocks_;  // in each group
};

}  // namespace lockstep::zero

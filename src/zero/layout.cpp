#include "zero/layout.hpp"

#include <span>

#include "ops/operands.hpp"

namespace lockstep::zero {

Layout::Layout(const model::ParameterList& parameters, int ranks, Index alignment)
    : parameters_(parameters), ranks_(ranks), alignment_(alignment), blocks_(parameters.group_count()) {
  for (GroupId group = 0; group < group_count(); ++group) {
    const Range members = parameters.members(group);
    Index offset = 0;
    for (ParameterId id = members.begin; id < members.end; ++id) {
      const Index size = parameters[id].size();
      places_.push_back({offset, offset + size});
      offset += round_up(size, alignment);
      blocks_[group] += ceil_div(size, ops::kBlock);
    }
  }
}

Range Layout::whole(GroupId group) const {
  return {0, round_up(places_[parameters_.members(group).end - 1].end, alignment_)};
}

Range Layout::shard(GroupId group, int rank) const {
  const Range blocks = share_of(blocks_[group], ranks_, rank);
  return {block_start(group, blocks.begin), block_start(group, blocks.end)};
}

bool Layout::are_alike(GroupId first, GroupId second) const {
  const auto places_of = [&](GroupId group) {
    const Range members = parameters_.members(group);
    return std::span(places_).subspan(members.begin, members.size());
  };
  return std::ranges::equal(places_of(first), places_of(second), {}, &Range::size, &Range::size);
}

Index Layout::block_start(GroupId group, Index block) const {
  const Range members = parameters_.members(group);
  for (ParameterId id = members.begin; id < members.end; ++id) {
    const Index blocks = ceil_div(places_[id].size(), ops::kBlock);
    if (block < blocks) return places_[id].begin + block * ops::kBlock;
    block -= blocks;
  }
  return whole(group).end;
}

void Layout::bind(GroupId group, Memory memory, Precision precision, std::vector<Tensor>& table) const {
  const Range members = parameters_.members(group);
  for (ParameterId id = members.begin; id < members.end; ++id) {
    std::byte* const data = memory.data + places_[id].begin * bytes_per_element(precision);
    table[id] = dense_tensor(data, precision, parameters_[id].rows(), parameters_[id].cols());
  }
}

}  // namespace lockstep::zero

#include "zero/layout.hpp"

#include "model/weights.hpp"
#include "ops/operands.hpp"

namespace lockstep::zero {

Layout::Layout(const model::ParameterList& parameters, int ranks, Index alignment, WeightTypes types)
    : parameters_(parameters), ranks_(ranks), groups_(parameters.group_count(), {types.run}) {
  for (GroupId number = 0; number < trained_groups(); ++number) {
    const Index first_frozen = group_count();
    const auto frozen_in = [&](Precision precision) -> Group& {
      const auto found =
          std::ranges::find(groups_.begin() + first_frozen, groups_.end(), precision, &Group::precision);
      return found == groups_.end() ? groups_.emplace_back(Group{precision}) : *found;
    };
    for (ParameterId id = parameters.members(number).begin; id < parameters.members(number).end; ++id) {
      Group& group = parameters[id].trained ? groups_[number] : frozen_in(types.of(parameters[id]));
      const Index size = model::elements_in_memory(parameters[id]);
      places_.push_back({group.elements, group.elements + size});
      group.members.push_back(id);
      group.elements += round_up(size, alignment);
      group.blocks += ceil_div(size, ops::kBlock);
    }
    groups_[number].frozen_parts = {first_frozen, group_count()};
  }
}

Range Layout::shard(GroupId group, int rank) const {
  const Range blocks = share_of(groups_[group].blocks, ranks_, rank);
  return {block_start(group, blocks.begin), block_start(group, blocks.end)};
}

bool Layout::are_alike(GroupId first, GroupId second) const {
  const auto size = [&](ParameterId id) { return places_[id].size(); };
  return std::ranges::equal(members(first), members(second), {}, size, size);
}

Index Layout::block_start(GroupId group, Index block) const {
  for (const ParameterId id : members(group)) {
    const Index blocks = ceil_div(places_[id].size(), ops::kBlock);
    if (block < blocks) return places_[id].begin + block * ops::kBlock;
    block -= blocks;
  }
  return whole(group).end;
}

void Layout::bind(GroupId group, Memory memory, Precision precision, std::vector<Tensor>& table) const {
  for (const ParameterId id : members(group)) {
    std::byte* const data = memory.data + places_[id].begin * bytes_per_element(precision);
    table[id] = dense_tensor(data, precision, parameters_[id].rows(), parameters_[id].cols());
  }
}

}  // namespace lockstep::zero

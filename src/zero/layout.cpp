#include "zero/layout.hpp"

#include <numeric>

#include "model/weights.hpp"

namespace lockstep::zero {

Layout::Layout(const model::ParameterList& parameters, int owners, Index alignment, WeightTypes types,
               bool pads, Range experts_shards)
    : parameters_(parameters),
      owners_(owners),
      experts_shards_(experts_shards),
      places_(parameters.count()),
      groups_(parameters.group_count(), {types.run}) {
  for (GroupId number = 0; number < trained_groups(); ++number) {
    const bool is_expert_parallel = groups_[number].is_expert_parallel =
        parameters.is_expert_parallel(number);
    const Index first_frozen = group_count();
    const auto frozen_in = [&](Precision precision) -> Group& {
      const auto found =
          std::ranges::find(groups_.begin() + first_frozen, groups_.end(), precision, &Group::precision);
      return found == groups_.end() ? groups_.emplace_back(Group{precision, is_expert_parallel}) : *found;
    };
    std::vector<ParameterId> ids(parameters.members(number).size());
    std::iota(ids.begin(), ids.end(), parameters.members(number).begin);
    std::ranges::stable_partition(ids, [&](ParameterId id) { return !is_orthogonalised(id); });
    for (const ParameterId id : ids) {
      Group& group = parameters[id].trained ? groups_[number] : frozen_in(types.of(parameters[id]));
      const Index size = model::elements_in_memory(parameters[id]);
      places_[id] = {group.elements, group.elements + size};
      group.members.push_back(id);
      group.elements += round_up(size, alignment);
      group.blocks += ceil_div(size, ops::kBlock);
    }
    groups_[number].frozen_parts = {first_frozen, group_count()};
  }
  if (!pads || owners == 1) return;
  for (Group& group : groups_) pad(group);
}

void Layout::pad(Group& group) {
  const Index blocks = round_up(group.blocks, shards_of(group).size());
  if (blocks * ops::kBlock > group.elements + group.elements / 8) return;
  for (Index first = 0; const ParameterId id : group.members) {
    places_[id] = shift(places_[id], first - places_[id].begin);
    first = round_up(places_[id].end, ops::kBlock);
  }
  group.blocks = blocks;
  group.elements = blocks * ops::kBlock;
  group.is_padded = true;
}

Range Layout::orthogonalised(GroupId group) const {
  const std::span<const ParameterId> ids = members(group);
  const auto first =
      std::ranges::partition_point(ids, [&](ParameterId id) { return !is_orthogonalised(id); });
  return {first == ids.end() ? whole(group).end : places_[*first].begin, whole(group).end};
}

Index Layout::shard_start(GroupId group, Index shard) const {
  const Range shards = shards_of(groups_[group]);
  Index block =
      groups_[group].blocks * (std::clamp(shard, shards.begin, shards.end) - shards.begin) / shards.size();
  if (groups_[group].is_padded) return block * ops::kBlock;
  for (const ParameterId id : members(group)) {
    const Index blocks = ceil_div(places_[id].size(), ops::kBlock);
    if (block < blocks) return places_[id].begin + block * ops::kBlock;
    block -= blocks;
  }
  return whole(group).end;
}

void Layout::bind(GroupId group, Memory memory, Precision precision, std::span<Tensor> table) const {
  for (const ParameterId id : members(group)) {
    std::byte* const data = memory.data + places_[id].begin * bytes_per_element(precision);
    table[id] = dense_tensor(data, precision, parameters_[id].rows(), parameters_[id].cols());
  }
}

}  // namespace lockstep::zero

#include "zero/muon_plan.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep::zero {

MuonPlan::Place MuonPlan::Turn::owner(Index map) const {
  const auto slot = static_cast<int>(map * data_ranks * tensor_ranks / std::ssize(maps));
  return {slot / tensor_ranks, slot % tensor_ranks};
}

// fp16 has too little range for a momentum.
MuonPlan::MuonPlan(const Sharding& sharding, const optim::Orthogonalisation& settings, int tensor_ranks,
                   ops::Target target)
    : sharding_(sharding),
      settings_(settings),
      shape_{1, 1, sharding.precision() == Precision::bf16 ? Precision::bf16 : Precision::fp32, target} {
  const Layout& layout = sharding.layout();
  for (const bool is_expert_parallel : {false, true}) {
    std::vector<GroupId> layers;
    for (GroupId group = 0; group < layout.trained_groups(); ++group) {
      if (layout.is_expert_parallel(group) == is_expert_parallel && !layout.orthogonalised(group).empty())
        layers.push_back(group);
    }
    const int data_ranks = sharding.place().ranks() / (is_expert_parallel ? sharding.expert_ranks() : 1);
    const Index ranks = Index{data_ranks} * tensor_ranks;
    for (Index batch = 0; batch < ceil_div(std::ssize(layers), ranks); ++batch) {
      const Range some = piece_of(std::ssize(layers), ranks, batch);
      add_batch({{layers.begin() + some.begin, layers.begin() + some.end}, is_expert_parallel}, data_ranks,
                tensor_ranks);
    }
  }
}

std::vector<MuonPlan::Map> MuonPlan::maps_in(const std::vector<GroupId>& groups) const {
  const Layout& layout = sharding_.layout();
  std::vector<Map> maps;
  for (const GroupId group : groups) {
    layout.for_each_tensor(group, layout.orthogonalised(group), [&](const Segment& segment) {
      if (segment.in_group.empty()) return;
      const model::Parameter& parameter = layout.parameters()[segment.parameter];
      for (Index row = 0; const Index rows : parameter.matrices) {
        const Range held{parameter.held.rows_before(row), parameter.held.rows_before(row + rows)};
        maps.push_back({group, rows, parameter.shape.back(), held.size(), parameter.cols(),
                        segment.in_group.begin + held.begin * parameter.cols()});
        row += rows;
      }
    });
  }
  return maps;
}

void MuonPlan::add_batch(Batch batch, int data_ranks, int tensor_ranks) {
  std::vector<Map> maps = maps_in(batch.groups);
  // Those that tensor ranks share come first, and in the same order on all of them.
  std::ranges::stable_sort(maps, std::greater(), [](const Map& map) {
    return std::pair(map.is_cut(), 1.0 * map.rows * map.cols * std::min(map.rows, map.cols));
  });
  for (const Map& map : maps) {
    const int sharers = map.is_cut() ? tensor_ranks : 1;
    if (batch.turns.empty() || batch.turns.back().tensor_ranks != sharers ||
        std::ssize(batch.turns.back().maps) == Index{data_ranks} * sharers)
      batch.turns.push_back({{}, data_ranks, sharers});
    batch.turns.back().maps.push_back(map);
    if (map.is_cut()) parts_ = std::max(parts_, sharers * map.in_group().size());
    iteration_ = std::max(iteration_, model::measure(shape_, [&](model::Arena& counter) {
                            return optim::NewtonSchulz(settings_, map.rows, map.cols, counter);
                          }));
  }
  Index shards = 0;
  for (const GroupId group : batch.groups) shards += shard(group).size();
  shards_ = std::max(shards_, shards);
  batches_.push_back(std::move(batch));
}

MuonPlan::Buffers MuonPlan::buffers(model::Arena& arena) const {
  return {arena.tensor(1, shards_), arena.tensor(1, parts_), arena.bytes(iteration_)};
}

MuonPlan::Buffers MuonPlan::buffers(Memory workspace) const {
  model::Arena arena(shape_, workspace);
  return buffers(arena);
}

Index MuonPlan::workspace_bytes() const {
  return batches_.empty() ? 0 : model::measure(shape_, [&](model::Arena& counter) { buffers(counter); });
}

optim::NewtonSchulz MuonPlan::iteration(const Map& map, Memory memory) const {
  model::Arena arena(shape_, memory);
  return {settings_, map.rows, map.cols, arena};
}

}  // namespace lockstep::zero

#include "comm/mesh.hpp"

#include <algorithm>
#include <cstdlib>

namespace lockstep::comm {
namespace {

ProcessGroup group_of(const Topology& all, int rank, int place, int count, int stride) {
  if (count == all.ranks()) return {place, all};
  std::vector<int> nodes(count);
  for (int member = 0; member < count; ++member)
    nodes[member] = all.node_of(rank + (member - place) * stride);
  return {place, Topology(nodes)};
}

}  // namespace

Topology::Topology(int ranks, int per_node) {
  for (int first = 0; first < ranks; first += per_node) firsts_.push_back(first);
  firsts_.push_back(ranks);
}

Topology::Topology(std::span<const int> hosts) {
  const int ranks = static_cast<int>(hosts.size());
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank == 0 || hosts[rank] != hosts[rank - 1]) firsts_.push_back(rank);
  }
  firsts_.push_back(ranks);
}

int Topology::node_of(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(firsts_, rank) - firsts_.begin()) - 1;
}

ProcessGroup Mesh::tensor_group(const Topology& all, int rank) const {
  return group_of(all, rank, part_of(rank), tensor, 1);
}

ProcessGroup Mesh::data_group(const Topology& all, int rank) const {
  return group_of(all, rank, replica_of(rank), data, tensor);
}

ProcessGroup Mesh::expert_group(const Topology& all, int rank) const {
  return group_of(all, rank, expert_rank_of(rank), expert, tensor);
}

ProcessGroup Mesh::stage_pair(const Topology& all, int rank, int other_stage) const {
  const int ahead = other_stage - stage_of(rank);
  return group_of(all, rank, ahead > 0 ? 0 : 1, 2, std::abs(ahead) * tensor * data);
}

}  // namespace lockstep::comm

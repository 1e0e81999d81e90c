#include "comm/mesh.hpp"

#include <cstdlib>
#include <vector>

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

ProcessGroup Mesh::tensor_group(const Topology& all, int rank) const {
  return group_of(all, rank, part_of(rank), tensor, 1);
}

ProcessGroup Mesh::data_group(const Topology& all, int rank) const {
  return group_of(all, rank, replica_of(rank), data, tensor);
}

ProcessGroup Mesh::stage_pair(const Topology& all, int rank, int other_stage) const {
  const int ahead = other_stage - stage_of(rank);
  return group_of(all, rank, ahead > 0 ? 0 : 1, 2, std::abs(ahead) * tensor * data);
}

}  // namespace lockstep::comm

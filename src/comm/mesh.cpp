#include "comm/mesh.hpp"

#include <cstdlib>
#include <vector>

namespace lockstep::comm {
namespace {

Line line_through(const Topology& all, int rank, int place, int count, int stride) {
  if (count == all.ranks()) return {place, all};
  std::vector<int> nodes(count);
  for (int member = 0; member < count; ++member)
    nodes[member] = all.node_of(rank + (member - place) * stride);
  return {place, Topology(nodes)};
}

}  // namespace

Line Mesh::tensor_line(const Topology& all, int rank) const {
  return line_through(all, rank, part_of(rank), tensor, 1);
}

Line Mesh::data_line(const Topology& all, int rank) const {
  return line_through(all, rank, replica_of(rank), data, tensor);
}

Line Mesh::stage_pair(const Topology& all, int rank, int other_stage) const {
  const int ahead = other_stage - stage_of(rank);
  return line_through(all, rank, ahead > 0 ? 0 : 1, 2, std::abs(ahead) * tensor * data);
}

}  // namespace lockstep::comm

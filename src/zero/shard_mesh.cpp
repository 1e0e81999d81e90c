#include "zero/shard_mesh.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lockstep::zero {

ShardMesh::ShardMesh(comm::Topology nodes, int rank, int group_nodes)
    : nodes_(std::move(nodes)),
      node_(nodes_.node_of(rank)),
      rail_(static_cast<int>(rank - neighbours().begin)),
      rails_(nodes_.ranks()),
      group_nodes_(group_nodes) {
  for (int node = 0; node < nodes_.nodes(); ++node)
    rails_ = std::min(rails_, static_cast<int>(nodes_.members(node).size()));
}

std::optional<ShardMesh> ShardMesh::of(const comm::ProcessGroup& ranks, Index shard_ranks) {
  const comm::Topology& nodes = ranks.topology;
  if (shard_ranks >= nodes.ranks()) return ShardMesh(nodes, ranks.rank, nodes.nodes());
  Index largest = 0;
  Index common = shard_ranks;
  for (int node = 0; node < nodes.nodes(); ++node) {
    largest = std::max(largest, nodes.members(node).size());
    common = std::gcd(common, nodes.members(node).size());
  }
  if (shard_ranks % largest == 0 && nodes.nodes() % (shard_ranks / largest) == 0)
    return ShardMesh(nodes, ranks.rank, static_cast<int>(shard_ranks / largest));
  if (nodes.ranks() % shard_ranks != 0) return std::nullopt;
  // No node may belong to two groups, so the nodes are cut into smaller ones.
  return ShardMesh({nodes.ranks(), static_cast<int>(common)}, ranks.rank,
                   static_cast<int>(shard_ranks / common));
}

int ShardMesh::size(Level level) const {
  if (level == Level::node) return static_cast<int>(neighbours().size());
  return level == Level::group ? group_nodes_ : nodes_.nodes() / group_nodes_;
}

int ShardMesh::rank(Level level) const {
  if (level == Level::node) return rail_;
  return level == Level::group ? node_ % group_nodes_ : node_ / group_nodes_;
}

Range ShardMesh::shards(Placement placement) const {
  if (placement == Placement::none) return {};
  if (placement >= Placement::replicated) return {0, owners()};
  const auto level = static_cast<Level>(placement);
  return shards(level, rank(level));
}

Range ShardMesh::shards(Level level, int peer) const {
  const Range all = shards(whole_at(level));
  const Index each = all.size() / (level == Level::node ? rails_ : size(level));
  return {std::min(all.begin + peer * each, all.end), std::min(all.begin + (peer + 1) * each, all.end)};
}

int ShardMesh::owner_of(Index shard) const {
  const auto on_rail = static_cast<int>(shard % nodes_.nodes());
  const int replicas = size(Level::replicas);
  const int node = on_rail % replicas * group_nodes_ + on_rail / replicas;
  return static_cast<int>(nodes_.members(node).begin + shard / nodes_.nodes());
}

comm::Partition Shards::partition(Level level) const {
  return [this, level](int peer) {
    const Range part = elements(mesh_->shards(level, peer));
    const Index first = range(whole_at(level)).begin;
    return Range{part.begin - first, part.end - first};
  };
}

}  // namespace lockstep::zero

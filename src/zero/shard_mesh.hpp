#pragma once

#include <optional>

#include "comm/collectives.hpp"
#include "comm/mesh.hpp"

namespace lockstep::zero {

// How much of each group of parameters a rank keeps. Each of the first four lies within the next.
enum class Placement {
  sharded,        // its own share among all data-parallel ranks
  group_sharded,  // its share within its shard group
  node_sharded,   // its share within its node
  replicated,
  node_shared,  // the node's ranks have one copy of the whole between them
  none,
};

// The ranks whose shares in one of those placements make up the next.
enum class Level { replicas, group, node };
constexpr int kLevels = 3;

constexpr Placement part_at(Level level) { return static_cast<Placement>(level); }
constexpr Placement whole_at(Level level) { return static_cast<Placement>(static_cast<int>(level) + 1); }

// The data-parallel ranks as a grid, [replicas, nodes of a shard group, rails]. A node is ranks that share
// memory, so a GPU is one by itself, and a rail is the ranks that have the same place on their nodes. There
// are as many rails as the smallest node has ranks. A rank beyond them computes, but owns nothing.
class ShardMesh {
 public:
  // With shard groups of that many ranks, if the ranks can be cut so. Nodes that differ count as the largest.
  static std::optional<ShardMesh> of(const comm::ProcessGroup& ranks, Index shard_ranks);

  const comm::Topology& nodes() const { return nodes_; }
  Range neighbours() const { return nodes_.members(node_); }  // with this rank
  int owners() const { return rails_ * nodes_.nodes(); }
  bool is_owner() const { return rail_ < rails_; }

  int size(Level level) const;
  int rank(Level level) const;
  // Shards are numbered by rail, then by node, and then by replica, so that every share is a run of them.
  Range shards(Placement placement) const;
  // The share of one of this rank's peers at that level.
  Range shards(Level level, int peer) const;
  // Among the data-parallel ranks.
  int owner_of(Index shard) const;

 private:
  ShardMesh(comm::Topology nodes, int rank, int group_nodes);

  comm::Topology nodes_;
  int node_;
  int rail_;
  int rails_;
  int group_nodes_;
};

// A message that is cut into one shard for each owner of a mesh, which must outlive it.
class Shards {
 public:
  // start(n) is the first element of shard n, or the end of the last. Beyond the placement `whole`, other
  // ranks have another message.
  Shards(const ShardMesh& mesh, std::function<Index(Index shard)> start,
         Placement whole = Placement::replicated)
      : mesh_(&mesh), start_(std::move(start)), whole_(whole) {}

  // Whether this rank has peers at that level with the same message.
  bool spans(Level level) const { return whole_at(level) <= whole_ && mesh_->size(level) > 1; }
  Range range(Placement placement) const { return elements(mesh_->shards(placement)); }
  // Of range(whole_at(level)), counted from its beginning. The result refers to this.
  comm::Partition partition(Level level) const;

 private:
  Range elements(Range shards) const { return {start_(shards.begin), start_(shards.end)}; }

  const ShardMesh* mesh_;
  std::function<Index(Index)> start_;
  Placement whole_;
};

}  // namespace lockstep::zero

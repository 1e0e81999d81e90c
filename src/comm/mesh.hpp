#pragma once

#include <span>
#include <vector>

#include "core/index.hpp"

namespace lockstep::comm {

// Which ranks of a group can read each other's memory. A node here is a run of consecutive ranks that can.
// The World numbers ranks host by host, so it is a host unless shared memory is off.
class Topology {
 public:
  // `per_node` on every node but perhaps the last. With 1, no rank shares memory.
  Topology(int ranks, int per_node);
  // Ranks with the same number in `hosts` share memory.
  explicit Topology(std::span<const int> hosts);

  int ranks() const { return firsts_.back(); }
  int nodes() const { return static_cast<int>(firsts_.size()) - 1; }
  bool shares_memory() const { return nodes() < ranks(); }

  int node_of(int rank) const;
  Range members(int node) const { return {firsts_[node], firsts_[node + 1]}; }

  // The rank of `node` that passes on a message of `root`: on its own node, the root.
  int agent(int node, int root) const { return node == node_of(root) ? root : firsts_[node]; }

 private:
  std::vector<int> firsts_;  // of each node, and then the number of ranks
};

// The ranks that differ in only one coordinate of a mesh.
struct ProcessGroup {
  int rank;  // among them
  Topology topology;

  int ranks() const { return topology.ranks(); }
};

// A job's ranks as a grid: rank = (stage * data + replica) * tensor + part. The parts of a layer talk the
// most, so they are neighbours on a node; stages talk the least, and are furthest apart.
struct Mesh {
  int tensor = 1;
  int data = 1;
  int pipeline = 1;
  int expert = 1;  // divides `data`: each run of so many replicas has one copy of the experts

  int ranks() const { return tensor * data * pipeline; }
  bool splits_model() const { return tensor * pipeline > 1; }

  int part_of(int rank) const { return rank % tensor; }
  int replica_of(int rank) const { return rank / tensor % data; }
  int expert_rank_of(int rank) const { return replica_of(rank) % expert; }
  int stage_of(int rank) const { return rank / (tensor * data); }
  int rank_at(int part, int replica, int stage) const { return (stage * data + replica) * tensor + part; }

  // Through `rank`, where `all` says which of the job's ranks share memory.
  ProcessGroup tensor_group(const Topology& all, int rank) const;
  ProcessGroup data_group(const Topology& all, int rank) const;
  ProcessGroup expert_group(const Topology& all, int rank) const;
  // It and its counterpart in another stage.
  ProcessGroup stage_pair(const Topology& all, int rank, int other_stage) const;
};

}  // namespace lockstep::comm

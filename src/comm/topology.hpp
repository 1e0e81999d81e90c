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

  // The rank of `node` that does the node's work for `owner`'s part of a message: on its own node, the owner.
  int agent(int node, int owner) const;
  // The owners whose agent `rank` is, in order.
  std::vector<int> clients(int rank) const;

 private:
  std::vector<int> firsts_;  // of each node, and then the number of ranks
};

}  // namespace lockstep::comm

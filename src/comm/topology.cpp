#include "comm/topology.hpp"

#include <algorithm>

namespace lockstep::comm {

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

int Topology::agent(int node, int owner) const {
  return firsts_[node] + (owner - firsts_[node_of(owner)]) % static_cast<int>(members(node).size());
}

std::vector<int> Topology::clients(int rank) const {
  const Range mine = members(node_of(rank));
  std::vector<int> owners;
  for (int node = 0; node < nodes(); ++node) {
    for (Index owner = firsts_[node] + rank - mine.begin; owner < firsts_[node + 1]; owner += mine.size())
      owners.push_back(static_cast<int>(owner));
  }
  return owners;
}

}  // namespace lockstep::comm

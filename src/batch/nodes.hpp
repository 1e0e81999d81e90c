#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/communicator.hpp"

namespace lockstep::batch {

// The node of each of a job's ranks, by the name that the scheduler has for it.
class Nodes {
 public:
  // Collective.
  explicit Nodes(const comm::Communicator& ranks);

  const std::vector<std::string>& by_rank() const { return names_; }
  // Sorted, and each once.
  std::vector<std::string> of(std::span<const int> ranks) const;
  int most_ranks_on_one() const;
  // "rank 3 on node7", or "ranks 4, 5 on node7, node8".
  std::string describe(std::span<const int> ranks) const;

 private:
  std::vector<std::string> names_;
};

}  // namespace lockstep::batch

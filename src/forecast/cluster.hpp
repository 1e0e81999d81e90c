#pragma once

#include "core/index.hpp"

namespace lockstep::forecast {

// What a job asks the queue for. Whether its ranks have GPUs is ops::target.
struct Cluster {
  int ranks = 1;
  int ranks_per_node = 1;  // on every node but perhaps the last
  int threads = 1;         // of each rank

  Index nodes() const { return ceil_div(ranks, ranks_per_node); }
};

}  // namespace lockstep::forecast

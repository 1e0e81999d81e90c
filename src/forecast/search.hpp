#pragma once

#include <string>
#include <vector>

#include "forecast/forecast.hpp"
#include "forecast/layouts.hpp"

namespace lockstep::forecast {

struct SearchLimits {
  Index bytes_per_rank;
  Keys held;
  std::string disk;    // for offloading, if the job names none; may be empty
  Index layouts = 10;  // at most
};

struct Fitting {
  struct Layout {
    Job job;
    Index peak_bytes;
    Index host_bytes, disk_bytes;  // offloaded
    double seconds;
  };

  // Fastest first. No two differ only in their micro-batch, and none offloads without need.
  std::vector<Layout> layouts;
  // Those that could be among them, but for which there was no time. Almost always none.
  Index untried = 0;
};

// Plans the layouts in the order of the least time that they could take, until the rest cannot compete.
Fitting find_layouts(const Job& job, const Cluster& cluster, const Rates& rates, const SearchLimits& limits);

// For a job that does not fit: "it would fit with zero.stage = 3", or on how many ranks. The rates are
// assumed.
std::string what_would_fit(const Job& job, Cluster cluster, Index bytes_per_rank);

}  // namespace lockstep::forecast

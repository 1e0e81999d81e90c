#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "forecast/forecast.hpp"
#include "forecast/rates.hpp"
#include "plan/job.hpp"

namespace lockstep::forecast {

// A layout is a choice of the keys that change what a job takes, but not what it learns.

struct Choice {
  std::string_view key;
  std::string value;

  bool operator==(const Choice&) const = default;
};

std::vector<Choice> layout_of(const Job& job);

// What to give on the command line to turn one job's layout into the other's.
std::vector<Choice> changes_between(const Job& from, const Job& to);

using Keys = std::set<std::string, std::less<>>;

// `job` in each layout that is worth trying and that the parameter file would accept, the plainer ones first.
// The keys in `held` stay as they are. `disk` stands in for an absent zero.offload_path.
std::vector<Job> layouts_of(const Job& job, const Cluster& cluster, const Keys& held,
                            const std::string& disk);

struct SearchLimits {
  Index bytes_per_rank;
  Keys held;
  std::string disk;                        // for offloading, if the job names none; may be empty
  Index layouts = 10;                      // at most
  std::function<bool(const Job&)> admits;  // if there is none, all layouts are admitted
  std::vector<Index> other_phases;         // in which a layout must fit too
  bool insists = false;                    // on one layout that fits, however long that takes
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

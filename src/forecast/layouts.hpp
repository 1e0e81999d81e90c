#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "forecast/cluster.hpp"
#include "plan/job.hpp"

// A layout is a choice of the keys that change what a job takes, but not what it learns.
namespace lockstep::forecast {

struct Choice {
  std::string_view key;
  std::string value;

  bool operator==(const Choice&) const = default;
};

// What to give on the command line to turn one job's layout into the other's.
std::vector<Choice> changes_between(const Job& from, const Job& to);

using Keys = std::set<std::string, std::less<>>;

// `job` in each layout that is worth trying and that the parameter file would accept, the plainer ones first.
// The keys in `held` stay as they are. `disk` stands in for an absent zero.offload_path.
std::vector<Job> layouts_of(const Job& job, const Cluster& cluster, const Keys& held,
                            const std::string& disk);

}  // namespace lockstep::forecast

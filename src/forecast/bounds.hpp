#pragma once

#include <map>
#include <optional>

#include "comm/mesh.hpp"
#include "forecast/group.hpp"
#include "plan/job.hpp"

namespace lockstep::forecast {

// The least that a layout could take, without planning it: perfectly balanced stages, the fewest buffers for
// messages, and all traffic hidden until it outlasts the computing.
class Bounds {
 public:
  struct Least {
    double bytes;
    double seconds;
  };

  // `rates` must outlive it.
  Bounds(const Cluster& cluster, const Rates& rates) : cluster_(cluster), rates_(rates) {}

  // For layouts of one job, on any number of such nodes. Nothing if its model cannot be split so.
  std::optional<Least> of(const Job& job, int ranks);

 private:
  // Of one part of the whole model, in a large micro-batch.
  struct Profile {
    Index units = 0;  // 0 if there can be no such part
    Index lowest_trained = 0;
    double elements = 0;  // that are trained
    double moments = 0;   // of all those, but for Muon's
    double frozen_bytes = 0;
    double largest_group = 0;
    double process_bytes = 0;
    // For each sample.
    double saved_bytes = 0;
    double input_bytes = 0;
    double forward_seconds = 0;
    double seconds = 0;
  };
  Profile profile(Job job) const;

  Cluster cluster_;
  const Rates& rates_;
  std::map<Index, Profile> profiles_;  // by parallel.tensor
};

}  // namespace lockstep::forecast

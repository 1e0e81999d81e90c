#pragma once

#include "forecast/rates.hpp"
#include "forecast/timeline.hpp"
#include "plan/plan.hpp"

namespace lockstep::forecast {

// A rank's step, if the other stages of its pipeline never kept it waiting.
struct RankStep {
  Cost rounds;   // all of them
  Cost closing;  // the norm and the update
};

// Walks the plan's schedule as engine::Engine does, with a clock in place of kernels and messages. `plan` is
// that of `rank`, which is taken to have a micro-batch in every round.
RankStep simulate_step(const Job& job, const plan::Plan& plan, int rank, const Cluster& cluster,
                       const Rates& rates);

// Whether the job's ranks will read each other's memory, given room in /dev/shm.
bool shares_memory(const Job& job);

}  // namespace lockstep::forecast

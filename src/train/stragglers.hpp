#pragma once

#include <vector>

#include "batch/nodes.hpp"
#include "core/log.hpp"
#include "engine/phases.hpp"
#include "plan/plan.hpp"

namespace lockstep::train {

// Warns of ranks whose passes steadily take longer than those of the others that have the same layers.
class StragglerWatch {
 public:
  // The arguments must outlive it.
  StragglerWatch(const comm::Communicator& ranks, const batch::Nodes& nodes, const plan::Plan& plan,
                 const Log& log)
      : ranks_(ranks), nodes_(nodes), plan_(plan), log_(log), slow_windows_(ranks.size()) {}

  // Collective, though it seldom communicates. `phases` are this rank's, in a step of `micro_batches`.
  void add_step(const engine::PhaseSeconds& phases, Index micro_batches);

 private:
  // Some steps of one rank.
  struct Window {
    double seconds = 0;
    Index micro_batches = 0;

    double pace() const { return seconds / static_cast<double>(micro_batches); }
  };

  void compare(const std::vector<Window>& windows);

  const comm::Communicator& ranks_;
  const batch::Nodes& nodes_;
  const plan::Plan& plan_;
  const Log& log_;
  Window window_;
  Index steps_ = 0;  // in it
  Index window_steps_ = 8;
  std::vector<Index> slow_windows_;  // in a row, by rank
};

}  // namespace lockstep::train

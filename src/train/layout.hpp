#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/engine.hpp"
#include "store/base.hpp"
#include "store/checkpoints.hpp"
#include "train/run.hpp"

// Puts a phase of a run on this job's ranks, to train or to replay it. All calls are collective.
namespace lockstep::train {

// One phase's plan for this rank. Making it throws SettingError unless it fits.
struct Layout {
  Layout(const comm::Communicator& ranks, const plan::Machine& machine, const Request& request,
         const Job& phase, const Log& log);

  Job job;
  plan::Plan plan;
  std::vector<std::string> offload_lines;
  Index spare_bytes;
};

// Loading has zeroed whatever of the reducer's the checkpoint does not have for this many ranks.
void settle_rank_state(store::CheckpointHeader& position, const Job& job, int ranks, const Log& log);

std::optional<store::Base> open_base(const comm::Communicator& ranks, const plan::Plan& plan,
                                     const std::optional<store::Resumed>& resumed);

// Those that the checkpoint has not given. Returns the base, if it took frozen ones from there.
std::optional<store::Base> load_weights(const comm::Communicator& ranks, const Request& request,
                                        const Layout& layout, engine::Engine& engine,
                                        const std::optional<store::Resumed>& resumed, const Log& log);

}  // namespace lockstep::train

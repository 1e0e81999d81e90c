#pragma once

#include <optional>

#include "app/commands.hpp"
#include "forecast/auto_layout.hpp"
#include "input/parameters.hpp"
#include "plan/machine.hpp"
#include "store/checkpoint_header.hpp"

// Settles the layout keys that are `auto`. The vocabulary must be settled before.
namespace lockstep::app {

// Collective: for the job that these ranks are, and that goes on from `resumed`, by default the checkpoint
// that run.dir would. It logs the choice, and does nothing if no key is auto. Throws SettingError.
void settle_layout(const Invocation& invocation, const plan::Machine& machine, input::Parameters& parameters,
                   std::optional<store::CheckpointHeader> resumed = {});

// The same choice in one process, for any job. `rates` has only those that were given or that a check has
// measured: a moment's measurement would make the choice a matter of luck.
forecast::AutoLayout settle_layout(input::Parameters& parameters, const forecast::Cluster& cluster,
                                   forecast::Rates rates, std::optional<Index> bytes_per_rank,
                                   const std::optional<store::CheckpointHeader>& resumed,
                                   bool has_shared_memory = true);

// Collective. That of the checkpoint which the run would resume from, if any key is auto.
std::optional<store::CheckpointHeader> header_for_layout(const comm::Communicator& ranks,
                                                         const input::Parameters& parameters);

// What each node holds of the data: 0 unless it is images. Throws InputError.
Index image_bytes_of(const Job& job);
// What that leaves of a rank's memory.
Index beside_images(Index bytes_per_rank, Index image_bytes, const forecast::Cluster& cluster);

}  // namespace lockstep::app

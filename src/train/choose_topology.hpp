#pragma once

#include <functional>

#include "comm/communicator.hpp"
#include "comm/topology.hpp"
#include "core/log.hpp"
#include "train/plan.hpp"

namespace lockstep::train {

// The ranks of each host share memory, unless run.shared_memory forbids it or, with a note, some host lacks
// the room. Collective.
comm::Topology choose_topology(
    const comm::Communicator& ranks, const Job& job, const Log& log,
    const std::function<comm::MessageMemory(const Plan&)>& memory_of = &Plan::message_memory);

}  // namespace lockstep::train

#pragma once

#include <functional>
#include <string>

#include "comm/communicator.hpp"
#include "comm/topology.hpp"
#include "core/log.hpp"
#include "plan/plan.hpp"

namespace lockstep::plan {

// The ranks of each host share memory, unless run.shared_memory forbids it or, with a note, some host lacks
// the room. Collective.
comm::Topology choose_topology(const comm::Communicator& ranks, const Job& job, const Log& log);

// The same without a job. `memory_on` says what this rank would share on a topology.
comm::Topology share_if_room(const comm::Communicator& ranks,
                             const std::function<comm::MessageMemory(const comm::Topology&)>& memory_on,
                             const std::function<void(const std::string&)>& note);

}  // namespace lockstep::plan

#pragma once

#include <string>
#include <vector>

#include "plan/machine.hpp"
#include "plan/plan.hpp"

namespace lockstep::plan {

// Collective. Throws a SettingError unless each node has room for what its ranks offload, and can reach its
// disk as the settings say. Returns lines for the log.
std::vector<std::string> check_offload(const comm::Communicator& ranks, const Machine& machine,
                                       const Job& job, const Plan& plan);

}  // namespace lockstep::plan

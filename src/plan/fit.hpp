#pragma once

#include <functional>
#include <string>

#include "plan/machine.hpp"
#include "plan/plan.hpp"

namespace lockstep::plan {

// What a rank is expected to take at most, of a node's memory or a GPU's: its plan, and an estimate of the
// program, its libraries and its threads.
Index peak_bytes(const Plan& plan, Index threads);

// The part of a node's images that adds to a rank's peak, since it has nobody to share them with.
Index own_image_bytes(Index image_bytes, int ranks_on_node);

// Completes "...; " in the error for a job whose peak_bytes may not exceed `bytes_per_rank`.
using WhatWouldFit = std::function<std::string(Index bytes_per_rank)>;

// Collective. Throws a SettingError unless all plans fit. Returns what they leave of the node's own memory.
Index check_memory(const comm::Communicator& ranks, const Machine& machine, const Job& job, const Plan& plan,
                   const WhatWouldFit& what_would_fit);

// Collective. That of the rank which has the most.
MemoryUse largest_memory(const comm::Communicator& ranks, const Plan& plan);

}  // namespace lockstep::plan

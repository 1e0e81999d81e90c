#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/mesh.hpp"
#include "core/log.hpp"
#include "plan/machine.hpp"
#include "plan/plan.hpp"

// Whether plans fit the machine's memory, and which of it their ranks can share.
namespace lockstep::plan {

// A few numbers for each block: the gradient's grids, bounds and norms.
Index norm_bytes(const Plan& plan);
// An estimate of those, the program, its libraries and its threads.
Index process_bytes(const Plan& plan, Index threads);
// What a rank is expected to take at most, of a node's memory or a GPU's: that, and its plan.
Index peak_bytes(const Plan& plan, Index threads);

// The part of a node's images that adds to a rank's peak, since it has nobody to share them with.
Index own_image_bytes(ops::Target target, Index image_bytes, int ranks_on_node);

// Completes "...; " in the error for a job whose peak_bytes may not exceed `bytes_per_rank`.
using WhatWouldFit = std::function<std::string(Index bytes_per_rank)>;

// Collective. The peak_bytes and library_bytes that check_memory would allow every rank; nothing if unknown.
std::optional<Index> memory_per_rank(const comm::Communicator& ranks, const Machine& machine);

// Collective. Throws a SettingError unless all plans fit. Returns what they leave of the node's own memory.
Index check_memory(const comm::Communicator& ranks, const Machine& machine, const Job& job, const Plan& plan,
                   const WhatWouldFit& what_would_fit);

// Collective. Throws a SettingError unless each node has room for what its ranks offload, and can reach its
// disk as the settings say. Returns lines for the log.
std::vector<std::string> check_offload(const comm::Communicator& ranks, const Machine& machine,
                                       const Job& job, const Plan& plan);

// Collective. That of the rank which has the most.
MemoryUse largest_memory(const comm::Communicator& ranks, const Plan& plan);

// Whether the ranks of a host will read each other's memory, given room in /dev/shm.
bool may_share_memory(const Job& job, ops::Target target);

// Collective: zero.shard_ranks, or else the smallest of shard_rank_choices with which all plans fit.
Index choose_shard_ranks(const comm::Communicator& ranks, const Machine& machine, const Job& job);

// They do if they may, unless some host lacks the room, which gives a note. Collective.
comm::Topology choose_topology(const comm::Communicator& ranks, ops::Target target, const Job& job,
                               const Log& log);

// The same without a job. `memory_on` says what this rank would share on a topology.
comm::Topology share_if_room(const comm::Communicator& ranks, ops::Target target,
                             const std::function<comm::MessageMemory(const comm::Topology&)>& memory_on,
                             const std::function<void(const std::string&)>& note);

}  // namespace lockstep::plan

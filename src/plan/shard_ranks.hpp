#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/mesh.hpp"
#include "plan/job.hpp"

// The sizes that a job's shard groups can have. In `topology`, which has all its ranks, a node shares memory.
namespace lockstep::plan {

bool allows_shard_ranks(const Job& job, const comm::Topology& topology, Index shard_ranks);

// For a job that does not set zero.shard_ranks, best first: from one of the `hosts` up to all data-parallel
// ranks.
std::vector<Index> shard_rank_choices(const Job& job, const comm::Topology& hosts, ops::Target target);

// The factor on what a choice needs, if there is one that fits even so.
constexpr double kWithRoom = 1.1;

// The first of those that fits with a tenth to spare, or else that fits at all, or else the last. `fits`
// takes a choice, and a factor for the memory that it needs.
Index first_fitting(std::span<const Index> choices, const std::function<bool(Index, double)>& fits);

// The data-parallel ranks through `rank`. Throws if they cannot be cut as zero.shard_ranks says.
comm::ProcessGroup checked_replicas(const Job& job, const comm::Topology& topology, int rank);

}  // namespace lockstep::plan

#include "plan/fit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "comm/transport.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "plan/libraries.hpp"
#include "plan/node.hpp"
#include "plan/shard_ranks.hpp"
#include "store/bands.hpp"

namespace lockstep::plan {
namespace {

Index band_bytes(const Plan& plan) {
  Index largest = 0;
  for (const model::Parameter& parameter : plan.model.parameters)
    largest = std::max(largest, parameter.held.is_striped() ? parameter.whole_size() : 0);
  return store::band_bytes(largest);
}

}  // namespace

Index norm_bytes(const Plan& plan) {
  return (3 * plan.sharding.blocks(zero::Placement::node_sharded) +
          5 * plan.sharding.blocks(zero::Placement::sharded)) *
         zero::kFloatBytes;
}

// The figures for a CPU are those of runs on one node with MPICH.
Index process_bytes(const Plan& plan, Index threads) {
  constexpr Index kMebibyte = Index{1} << 20;
  if (plan.target == ops::Target::gpu) {
    constexpr Index kProductWorkspace = 32 * kMebibyte;
    return MemoryBudget::kGpuReserve + kProductWorkspace + norm_bytes(plan);
  }
  constexpr Index kProgram = 8 * kMebibyte;  // with MPI, and a buffer for saving
  constexpr Index kThreadScratch = 31 * kMebibyte / 4;
  return kProgram + band_bytes(plan) + threads * kThreadScratch + norm_bytes(plan);
}

Index peak_bytes(const Plan& plan, Index threads) {
  return plan.memory().total() + process_bytes(plan, threads);
}

Index own_image_bytes(ops::Target target, Index image_bytes, int ranks_on_node) {
  return target == ops::Target::cpu && ranks_on_node == 1 ? image_bytes : 0;
}

// A GPU's budget is without the reserve, which a peak counts.
std::optional<Index> memory_per_rank(const comm::Communicator& ranks, const Machine& machine) {
  constexpr Index kUnknown = std::numeric_limits<Index>::max();
  const MemoryBudget budget = machine.memory_budget();
  const Index reserve = machine.target() == ops::Target::gpu ? MemoryBudget::kGpuReserve : 0;
  const Index mine = budget.available ? *budget.available / budget.sharers.size() + reserve : kUnknown;
  const Index least = -ranks.max(-mine, "the others to check their memory");
  return least == kUnknown ? std::nullopt : std::optional(least);
}

// The process has by now taken most of what it needs beside the plan.
Index check_memory(const comm::Communicator& ranks, const Machine& machine, const Job& job, const Plan& plan,
                   const WhatWouldFit& what_would_fit) {
  const MemoryBudget budget = machine.memory_budget();
  const Index needed = budget.needed(job_bytes(job, plan));
  ranks.agree("the others to check their memory", [&] {
    if (budget.has(needed)) return;
    const Index available = budget.available.value_or(0);
    throw SettingError(
        job.model.family->size_key,
        fmt::format(
            "makes, with {}, a model of {} parameters that needs {}; {}", counted(plan.model.layers, "layer"),
            format_count(plan.model.parameters.elements()), budget.describe_lack(needed),
            what_would_fit(available / budget.sharers.size() + process_bytes(plan, ops::thread_count()))));
  });
  constexpr Index kUnknown = std::numeric_limits<Index>::max();
  if (plan.target == ops::Target::gpu) return available_memory().value_or(kUnknown);
  return budget.available.value_or(kUnknown) - needed;
}

MemoryUse largest_memory(const comm::Communicator& ranks, const Plan& plan) {
  return std::ranges::max(ranks.all_gather(plan.memory(), "the others' plans"), {}, &MemoryUse::total);
}

bool may_share_memory(const Job& job, ops::Target target) {
  return target == ops::Target::cpu && job.run.shared_memory;
}

// A size that leaves its ranks no room in /dev/shm does not fit either.
Index choose_shard_ranks(const comm::Communicator& ranks, const Machine& machine, const Job& job) {
  if (job.zero.shard_ranks) return *job.zero.shard_ranks;
  const ops::Target target = machine.target();
  const comm::Topology hosts = comm::topology_of(ranks);
  const std::vector<Index> choices = shard_rank_choices(job, hosts, target);
  if (choices.size() == 1) return choices.front();
  const MemoryBudget budget = machine.memory_budget();
  const int nodes = choose_topology(ranks, target, job, Log(false)).nodes();
  Job trial = job;
  return first_fitting(choices, [&](Index choice, double factor) {
    trial.zero.shard_ranks = choice;
    const comm::Topology topology = choose_topology(ranks, target, trial, Log(false));
    if (topology.nodes() != nodes || !allows_shard_ranks(job, topology, choice)) return false;
    const Index needed = budget.needed(job_bytes(trial, Plan(trial, topology, ranks.rank(), target)));
    const bool fits = budget.has(static_cast<Index>(factor * static_cast<double>(needed)));
    return !ranks.any(!fits, "the others to check their memory");
  });
}

comm::Topology choose_topology(const comm::Communicator& ranks, ops::Target target, const Job& job,
                               const Log& log) {
  if (!may_share_memory(job, target)) return {ranks.size(), 1};
  return share_if_room(
      ranks, target,
      [&](const comm::Topology& hosts) { return Plan(job, hosts, ranks.rank(), target).message_memory(); },
      [&](const std::string& note) { log.line("note     {}", note); });
}

comm::Topology share_if_room(const comm::Communicator& ranks, ops::Target target,
                             const std::function<comm::MessageMemory(const comm::Topology&)>& memory_on,
                             const std::function<void(const std::string&)>& note) {
  comm::Topology apart(ranks.size(), 1);
  comm::Topology hosts = comm::topology_of(ranks);
  if (target != ops::Target::cpu || !hosts.shares_memory()) return apart;

  constexpr std::string_view kAwaited = "the others' plans";
  const std::vector<comm::MessageMemory> needs = ranks.all_gather(memory_on(hosts), kAwaited);
  const std::vector<Index> rooms = ranks.all_gather(comm::room_for_windows(), kAwaited);
  for (int node = 0; node < hosts.nodes(); ++node) {
    const Range members = hosts.members(node);
    const Index needed =
        comm::Transport::window_bytes(std::span(needs).subspan(members.begin, members.size()));
    const Index room = rooms[members.begin];
    if (members.size() == 1 || needed <= room) continue;
    note(
        fmt::format("/dev/shm on {} has room for {} of the {} that its ranks would share, so all messages go "
                    "through MPI, which is slower and gives the same bits",
                    ranks.broadcast(host_name(), static_cast<int>(members.begin), "a host's name"),
                    format_bytes(room), format_bytes(needed)));
    return apart;
  }
  return hosts;
}

}  // namespace lockstep::plan

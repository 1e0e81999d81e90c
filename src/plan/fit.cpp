#include "plan/fit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "ops/gpu.hpp"
#include "plan/node.hpp"

namespace lockstep::plan {
namespace {

constexpr Index kMebibyte = Index{1} << 20;

// Beside the plan. The figures for a CPU are those of runs on one node with MPICH.
Index process_bytes(const Plan& plan, Index threads) {
  if (ops::target == ops::Target::gpu) {
    constexpr Index kProductWorkspace = 32 * kMebibyte;
    constexpr Index kAttentionWorkspace = 1280 * kMebibyte;
    return MemoryBudget::kGpuReserve + kProductWorkspace +
           (plan.sharding.precision() == Precision::fp32 ? 0 : kAttentionWorkspace);
  }
  constexpr Index kProgram = 8 * kMebibyte;  // with MPI, and a buffer for saving
  constexpr Index kThreadScratch = 4 * kMebibyte;
  // For the norms, every rank receives a float for each block.
  const Index norms =
      plan.sharding.elements(zero::Placement::replicated) / ops::kBlock * Index{sizeof(float)};
  return kProgram + threads * kThreadScratch + norms;
}

}  // namespace

Index peak_bytes(const Plan& plan, Index threads) {
  return plan.memory().total() + process_bytes(plan, threads);
}

Index own_image_bytes(Index image_bytes, int ranks_on_node) {
  return ops::target == ops::Target::cpu && ranks_on_node == 1 ? image_bytes : 0;
}

// The process has by now taken most of what it needs beside the plan.
Index check_memory(const comm::Communicator& ranks, const Machine& machine, const Job& job, const Plan& plan,
                   const WhatWouldFit& what_would_fit) {
  const MemoryBudget budget = machine.memory_budget();
  const Index needed = budget.needed(plan.memory().total());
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
  if (ops::target == ops::Target::gpu) return available_memory().value_or(kUnknown);
  return budget.available.value_or(kUnknown) - needed;
}

MemoryUse largest_memory(const comm::Communicator& ranks, const Plan& plan) {
  return std::ranges::max(ranks.all_gather(plan.memory(), "the others' plans"), {}, &MemoryUse::total);
}

}  // namespace lockstep::plan

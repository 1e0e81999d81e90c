#include "app/generate_replica.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "ops/gpu.hpp"
#include "plan/fit.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kAwaitedMemory = "the others to check their memory";

// A team that has memory for fewer sequences reads its weights for too little, and had better be larger.
constexpr Index kFewestSlots = 8;

infer::Plan plan_for(const GenerateJob& job, const comm::ProcessGroup& team, const infer::Capacity& capacity,
                     std::optional<Index> available = {}) {
  return infer::make_plan(job.model.settings(), job.precision, capacity, available, team,
                          job.machine.target());
}

std::optional<Index> memory_of_rank(const GenerateJob& job) {
  const plan::MemoryBudget budget = job.machine.memory_budget();
  if (!budget.available) return std::nullopt;
  return *budget.available / budget.sharers.size();
}

// Teams are runs of neighbouring ranks, whose lengths differ by one at most.
Range team_of(const comm::Communicator& ranks, Index teams) {
  return share_of(ranks.size(), teams, (Index{ranks.rank() + 1} * teams - 1) / ranks.size());
}

comm::MessageMemory shared_memory(const infer::Plan& plan) {
  return {.own = infer::Decoder::shared_bytes(plan.model, plan.capacity)};
}

infer::Plan plan_that_fits(const GenerateJob& job, const comm::ProcessGroup& team,
                           const infer::Capacity& wanted) {
  infer::Capacity capacity = wanted;
  job.ranks.agree(kAwaitedMemory, [&] {
    const std::optional<Index> available = memory_of_rank(job);
    if (!available) return;
    while (!job.options.has_prompts() && capacity.positions >= 2 * capacity.tokens &&
           plan_for(job, team, capacity).bytes > *available)
      capacity.positions /= 2;
    capacity = plan_for(job, team, capacity, available).capacity;
  });
  for (Index* size : {&capacity.slots, &capacity.positions}) *size = -job.ranks.max(-*size, kAwaitedMemory);
  if (capacity.slots < wanted.slots)
    job.log.warning("there is memory for a batch of {} only", capacity.slots);
  if (capacity.positions < wanted.positions)
    job.log.warning("there is memory for a context of {} only", counted(capacity.positions, "token"));
  return plan_for(job, team, capacity);
}

}  // namespace

Index count_teams(const GenerateJob& job, const infer::Capacity& wanted, Index prompts) {
  const Index ranks = job.ranks.size();
  const Index largest = infer::most_ranks(job.model.settings());
  if (const std::optional<Index> size = job.options.tensor_parallel) {
    if (*size >= 1 && *size <= largest && ranks % *size == 0) return ranks / *size;
    throw InputError(fmt::format("--tensor-parallel is {}; use a divisor of the job's {}, and at most {}",
                                 *size, counted(ranks, "rank"), largest));
  }
  infer::Capacity least = wanted;
  least.slots = std::min(wanted.slots, kFewestSlots);
  const std::optional<Index> available = memory_of_rank(job);
  const Index fewest = ceil_div(ranks, largest);
  for (Index teams = std::min(ranks, prompts); teams > fewest; teams = ranks / (ranks / teams + 1)) {
    const Range team = team_of(job.ranks, teams);
    const comm::ProcessGroup group{static_cast<int>(job.ranks.rank() - team.begin),
                                   comm::Topology(static_cast<int>(team.size()), 1)};
    if (!job.ranks.any(available && plan_for(job, group, least).bytes > *available, kAwaitedMemory))
      return teams;
  }
  return fewest;
}

Replica::Replica(const GenerateJob& job, Index teams, const infer::Capacity& wanted)
    : kernels_(job.machine.kernels()),
      ranks_(job.ranks.split(static_cast<int>(team_of(job.ranks, teams).begin))),
      topology_(plan::share_if_room(
          ranks_, job.machine.target(),
          [&](const comm::Topology& hosts) {
            return shared_memory(plan_for(job, {ranks_.rank(), hosts}, wanted));
          },
          [&](const std::string& note) { job.log.warning("{}", note); })),
      plan_(plan_that_fits(job, {ranks_.rank(), topology_}, wanted)),
      transport_(ranks_, topology_, shared_memory(plan_), kernels_),
      team_{ranks_, transport_.collectives(ranks_),
            transport_.allocate("infer::decoder", shared_memory(plan_).own)} {
  job.ranks.agree("the others to read their weights", [&] {
    weights_.emplace(plan_.model.parameters, job.precision,
                     std::bind_front(&interchange::SavedModel::read_held, &job.model));
  });
  if (!job.ranks.is_root()) return;
  const Index ranks = job.ranks.size();
  std::string layout = ranks > 1 ? fmt::format(" of the first of {} ranks", ranks) : "";
  if (teams > 1)
    layout += teams == ranks ? ", which divide the prompts"
                             : fmt::format(", which divide the prompts among {} teams", teams);
  fmt::print(stderr, "Loaded {} of {} weights in {}; {}{} in all, on {}{}.\n",
             format_bytes(plan_.weight_bytes),
             name_of(job.model.settings().frozen_weights.value_or(job.precision)),
             format_duration(job.loading.seconds()), job.options.has_prompts() ? "" : "at most ",
             format_bytes(plan_.bytes),
             ops::gpu() ? job.machine.device_name() : counted(ops::thread_count(), "thread"), layout);
}

std::unique_ptr<infer::Decoder> Replica::make_decoder(Index positions) const {
  infer::Capacity own = capacity();
  own.positions = positions;
  return std::make_unique<infer::Decoder>(plan_.model, kernels_, weights_.value().tensors(), own, &team_);
}

}  // namespace lockstep::app

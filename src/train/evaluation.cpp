#include "train/evaluation.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "engine/runner.hpp"
#include "plan/choose_topology.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kAwaited = "the others to check their memory";
// The ranks wait for each other's losses after this many micro-batches each.
constexpr Index kRounds = 8;

Job job_of(const Evaluation& evaluation, int ranks, bool sharded) {
  Job job{.model = evaluation.model};
  job.train.precision = evaluation.precision;
  job.train.micro_batch = evaluation.micro_batch;
  job.train.global_batch = evaluation.micro_batch * ranks * kRounds;
  job.zero.stage = sharded ? 3 : 2;
  return job;
}

Job job_that_fits(const comm::Communicator& ranks, const plan::Machine& machine,
                  const Evaluation& evaluation) {
  const plan::MemoryBudget budget = machine.memory_budget();
  Index needed = 0;
  const auto fits = [&](const Job& job) {
    const plan::Plan plan(job, ranks.size(), ranks.rank());
    const plan::MemoryUse memory = plan.memory();
    needed = budget.needed(memory.weights + memory.batches + plan.evaluation.memory.bytes());
    return budget.has(needed);
  };
  if (Job whole = job_of(evaluation, ranks.size(), /*sharded=*/false);
      !evaluation.shard_weights && ranks.max(fits(whole) ? 0 : 1, kAwaited) == 0) {
    return whole;
  }
  Job sharded = job_of(evaluation, ranks.size(), /*sharded=*/true);
  const bool sharded_fits = fits(sharded);
  ranks.agree(kAwaited, [&] {
    if (sharded_fits) return;
    throw InputError(fmt::format("the evaluation needs {}; use more nodes{}{}", budget.describe_lack(needed),
                                 evaluation.model.sequence == 1 ? "" : ", a shorter --sequence",
                                 evaluation.precision == Precision::fp32 ? ", or --precision bf16" : ""));
  });
  return sharded;
}

comm::MessageMemory message_memory(const plan::Plan& plan) {
  comm::MessageMemory memory = plan.sharding.message_memory();
  memory.own += plan.evaluation.memory.bytes();
  return memory;
}

// Each rank reads its shard, and receives the others' if it keeps them too.
void load(const comm::Communicator& ranks, const zero::Sharding& sharding, const zero::ReadWeights& read,
          zero::Weights& weights) {
  const zero::Layout& layout = sharding.layout();
  ranks.agree("the others to read their weights", [&] {
    for (model::GroupId group = 0; group < layout.group_count(); ++group) {
      layout.for_each_tensor(group, sharding.owned(group), [&](const zero::Segment& segment) {
        zero::load_weights(read, layout.parameters()[segment.parameter], segment.in_tensor,
                           weights.buffer().stored(group, segment.in_group));
      });
    }
  });
  weights.share(layout.group_count());
}

}  // namespace

std::vector<engine::Loss> evaluate(const comm::Communicator& ranks, const plan::Machine& machine,
                                   const Evaluation& evaluation) {
  const Job job = job_that_fits(ranks, machine, evaluation);
  const plan::Plan plan(job, plan::choose_topology(ranks, job, Log(false), message_memory), ranks.rank());
  comm::Transport transport(ranks, plan.topology, message_memory(plan), machine.kernels());
  zero::Storage storage(ranks, plan.sharding);
  zero::Weights weights(transport, transport.collectives(ranks), storage, plan.sharding);
  load(ranks, plan.sharding, evaluation.read_weights, weights);
  engine::PhaseClock clock;
  const comm::Axes axes(ranks, plan.mesh);
  engine::Runner runner(axes, transport, job, plan, machine.kernels(), clock,
                        transport.allocate("train::workspace", plan.evaluation.memory.bytes()));
  std::vector<engine::Loss> losses;
  losses.reserve(evaluation.groups.size());
  for (const Range samples : evaluation.groups)
    losses.push_back(runner.evaluate(weights, evaluation.read_sample, samples));
  return losses;
}

}  // namespace lockstep::train

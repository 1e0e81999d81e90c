#include "train/evaluation.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "plan/fit.hpp"
#include "plan/libraries.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kAwaited = "the others to check their memory";
// The ranks wait for each other's losses after this many micro-batches each.
constexpr Index kRounds = 8;

Job job_of(const Evaluation& evaluation, int ranks, bool sharded) {
  Job job{.model = evaluation.model, .only_evaluates = true};
  job.train.objective = evaluation.objective;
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
    const plan::Plan plan(job, ranks.size(), ranks.rank(), machine.target());
    needed = budget.needed(plan::job_bytes(job, plan));
    return budget.has(needed);
  };
  if (Job whole = job_of(evaluation, ranks.size(), /*sharded=*/false);
      !evaluation.shard_weights && !ranks.any(!fits(whole), kAwaited)) {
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

}  // namespace

Evaluator::Evaluator(const comm::Communicator& ranks, const plan::Machine& machine,
                     const Evaluation& evaluation)
    : job_(job_that_fits(ranks, machine, evaluation)),
      plan_(job_, plan::choose_topology(ranks, machine.target(), job_, Log(false)), ranks.rank(),
            machine.target()),
      engine_(ranks, job_, plan_, machine.kernels(), clock_) {
  engine_.state().load(evaluation.read_weights);
}

}  // namespace lockstep::train

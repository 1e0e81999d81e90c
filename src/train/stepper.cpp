#include "train/stepper.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace lockstep::train {
namespace {

using namespace action;

// Carries out the actions of one round.
struct Performer {
  const MemoryPlan& memory;
  Memory workspace;
  zero::State& state;
  const ops::Kernels& kernels;
  PhaseClock& clock;
  zero::Round round;
  // A rank that sits the round out has none, and only serves its shards.
  std::optional<model::MicroBatch> batch;

  Memory at(Slot slot) const { return memory.at(slot, workspace); }

  void operator()(const Prefetch& action) const {
    clock.time(Phase::gather, [&] { state.weights().prefetch(action.group, at(action.weights)); });
  }
  void operator()(const Acquire& action) const {
    clock.time(Phase::gather, [&] { state.weights().acquire(action.group); });
  }
  void operator()(const Release& action) const { state.weights().release(action.group); }

  void operator()(const Forward& action) const {
    if (!batch) return;
    clock.time(Phase::forward, [&] {
      action.unit->forward({.kernels = kernels,
                            .batch = *batch,
                            .weights = state.weights().tensors(),
                            .input = at(action.input),
                            .output = at(action.output),
                            .saved = at(action.saved),
                            .scratch = at(action.scratch)});
    });
  }
  void operator()(const Backward& action) const {
    if (!batch) return;
    clock.time(Phase::backward, [&] {
      action.unit->backward({.kernels = kernels,
                             .batch = *batch,
                             .weights = state.weights().tensors(),
                             .gradients = state.gradients().tensors(),
                             .input = at(action.input),
                             .d_output = at(action.d_output),
                             .d_input = at(action.d_input),
                             .saved = at(action.saved),
                             .scratch = at(action.scratch)});
    });
  }

  void operator()(const BeginGradient& action) const {
    state.gradients().begin(action.group, round, at(action.gradient));
  }
  void operator()(const SendGradient& action) const {
    clock.time(Phase::reduce,
               [&] { state.gradients().ready(action.group, round, at(action.message), at(action.inbox)); });
  }
  void operator()(const AddGradient& action) const {
    clock.time(Phase::reduce, [&] { state.gradients().add(action.group, round, at(action.sum)); });
  }
};

}  // namespace

Stepper::Stepper(const comm::Communicator& ranks, const Job& job, const Plan& plan,
                 const ops::Kernels& kernels, PhaseClock& clock)
    : rank_(ranks.rank()),
      job_(job),
      plan_(plan),
      kernels_(kernels),
      clock_(clock),
      workspace_("train::workspace", plan.memory().workspace),
      batches_(ranks, job, plan.deal),
      state_(ranks, plan.sharding, kernels) {}

Loss Stepper::run_rounds(const Schedule& schedule, const ReadSample& read, Range samples, double loss_scale) {
  clock_.time(Phase::data, [&] { batches_.load(read, samples); });
  const Deal& deal = batches_.deal();
  for (Index number = 0; number < deal.rounds(); ++number) {
    Performer performer{schedule.memory, workspace_.memory(), state_, kernels_, clock_, deal.round(number)};
    if (rank_ < performer.round.active_ranks)
      performer.batch = batches_.micro_batch(number, &schedule == &plan_.training, loss_scale);
    for (const Action& action : schedule.actions) std::visit(performer, action);
  }
  Loss loss;
  clock_.time(Phase::reduce, [&] { loss = batches_.loss(); });
  return loss;
}

Gradient Stepper::compute_gradient(const ReadSample& read, Range samples, double loss_scale) {
  const Loss loss = run_rounds(plan_.training, read, samples, loss_scale);
  Gradient gradient{
      .loss = loss.mean(),
      .sum_to_mean = plan_.tokens_per_micro_batch / (std::max<Index>(loss.targets, 1) * loss_scale)};
  clock_.time(Phase::reduce, [&] { gradient.squared_norms = state_.gradients().squared_norms(); });
  const double squares = std::accumulate(gradient.squared_norms.begin(), gradient.squared_norms.end(), 0.0);
  gradient.norm = std::sqrt(squares) * gradient.sum_to_mean;
  return gradient;
}

void Stepper::update(const Gradient& gradient, optim::Progress done) {
  const optim::Update update(job_.optimizer, done, gradient.sum_to_mean, gradient.norm);
  const Schedule& schedule = plan_.training;
  clock_.time(Phase::update,
              [&] { state_.update(update, schedule.memory.at(schedule.update, workspace_.memory())); });
  clock_.time(Phase::gather, [&] { state_.finish_sharing(); });
}

Loss Stepper::evaluate(const ReadSample& read, Range samples) {
  Loss loss;
  clock_.time(Phase::validate, [&] {
    for (Index first = samples.begin; first < samples.end; first += job_.train.global_batch)
      loss += run_rounds(plan_.evaluation, read,
                         {first, std::min(first + job_.train.global_batch, samples.end)}, 1);
  });
  return loss;
}

}  // namespace lockstep::train

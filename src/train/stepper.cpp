#include "train/stepper.hpp"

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
    clock.time(Phase::reduce, [&] { state.gradients().ready(action.group, round, at(action.inbox)); });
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

double Stepper::run_rounds(const Schedule& schedule, const ReadSample& read, Index first_sample) {
  clock_.time(Phase::data, [&] { batches_.load(read, first_sample); });
  for (Index number = 0; number < plan_.deal.rounds(); ++number) {
    Performer performer{schedule.memory, workspace_.memory(),     state_, kernels_,
                        clock_,          plan_.deal.round(number)};
    if (rank_ < performer.round.active_ranks)
      performer.batch = batches_.micro_batch(number, &schedule == &plan_.training);
    for (const Action& action : schedule.actions) std::visit(performer, action);
  }
  double loss = 0;
  clock_.time(Phase::reduce, [&] { loss = batches_.mean_loss(); });
  return loss;
}

Gradient Stepper::compute_gradient(const ReadSample& read, Index first_sample) {
  Gradient gradient{.loss = run_rounds(plan_.training, read, first_sample)};
  clock_.time(Phase::reduce, [&] { gradient.squared_norms = state_.gradients().squared_norms(); });
  const double squares = std::accumulate(gradient.squared_norms.begin(), gradient.squared_norms.end(), 0.0);
  gradient.norm = std::sqrt(squares) / plan_.deal.micro_batches;
  return gradient;
}

double Stepper::update(const Gradient& gradient, Index updates_done) {
  const optim::Update update(job_.optimizer, updates_done, 1.0 / plan_.deal.micro_batches, gradient.norm);
  const Schedule& schedule = plan_.training;
  clock_.time(Phase::update,
              [&] { state_.update(update, schedule.memory.at(schedule.update, workspace_.memory())); });
  clock_.time(Phase::gather, [&] { state_.finish_sharing(); });
  return update.lr();
}

double Stepper::evaluate(const ReadSample& read, Index first_sample) {
  double loss = 0;
  clock_.time(Phase::validate, [&] { loss = run_rounds(plan_.evaluation, read, first_sample); });
  return loss;
}

}  // namespace lockstep::train

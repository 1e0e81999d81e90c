#include "engine/runner.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include "engine/passes.hpp"

namespace lockstep::engine {
namespace {

using namespace plan::action;

// Carries out the actions of one round.
struct Executor {
  const plan::MemoryPlan& memory;
  Memory workspace;
  zero::Weights& weights;
  zero::Reducer* reducer;  // null if the schedule has no backward pass
  const ops::Kernels& kernels;
  PhaseClock& clock;
  comm::Pipe& pipe;
  comm::Collectives* tensor_group;
  zero::Round round;
  // A rank that sits the round out has none, and only serves its shards.
  std::optional<model::MicroBatch> batch;

  Memory at(Slot slot) const { return memory.at(slot, workspace, round.number); }

  void operator()(const Prefetch& action) const {
    clock.time(Phase::gather, [&] { weights.prefetch(action.group, at(action.weights)); });
  }
  void operator()(const Acquire& action) const {
    clock.time(Phase::gather, [&] { weights.acquire(action.group); });
  }
  void operator()(const Release& action) const {
    clock.time(Phase::gather, [&] { weights.release(action.group); });
  }

  void operator()(const Forward& action) const {
    if (!batch) return;
    clock.time(Phase::forward, [&] {
      run_pass(action,
               {.kernels = kernels, .batch = *batch, .weights = weights.tensors(), .peers = tensor_group},
               std::bind_front(&Executor::at, this));
    });
  }
  void operator()(const Backward& action) const {
    if (!batch) return;
    clock.time(Phase::backward, [&] {
      run_pass(action,
               {.kernels = kernels,
                .batch = *batch,
                .weights = weights.tensors(),
                .gradients = reducer->gradients(),
                .peers = tensor_group},
               std::bind_front(&Executor::at, this));
    });
  }

  void operator()(const FetchSum& action) const {
    clock.time(Phase::reduce, [&] { reducer->fetch_sum(action.group, round, at(action.sum)); });
  }
  void operator()(const ReleaseSum& action) const {
    clock.time(Phase::reduce, [&] { reducer->release_sum(action.group); });
  }
  void operator()(const BeginGradient& action) const {
    reducer->begin(action.group, round, at(action.gradient));
  }
  void operator()(const SendGradient& action) const {
    clock.time(Phase::reduce, [&] {
      reducer->send(action.group, round, at(action.message), at(action.inbox), at(action.sum));
    });
  }
  void operator()(const FinishGradient& action) const {
    clock.time(Phase::reduce, [&] { reducer->finish(action.group); });
  }

  void operator()(const Send& action) const {
    if (batch) clock.time(Phase::pipeline, [&] { pipe.send(action.direction, at(action.bytes)); });
  }
  void operator()(const AwaitSent& action) const {
    clock.time(Phase::pipeline, [&] { pipe.await_sent(action.direction); });
  }
  void operator()(const Receive& action) const {
    if (batch) clock.time(Phase::pipeline, [&] { pipe.receive(action.direction, at(action.bytes)); });
  }
  void operator()(const JoinTied& action) const {
    clock.time(Phase::pipeline,
               [&] { reducer->join(action.group, pipe.ends(), at(action.message), at(action.scratch)); });
  }
};

}  // namespace

Runner::Runner(const comm::Axes& axes, comm::Transport& transport, const Job& job, const plan::Plan& plan,
               const ops::Kernels& kernels, PhaseClock& clock, Memory workspace)
    : axes_(axes),
      tensor_group_(plan.mesh.tensor > 1 ? &transport.collectives(axes.tensor()) : nullptr),
      pipe_(axes, transport),
      job_(job),
      plan_(plan),
      kernels_(kernels),
      clock_(clock),
      workspace_(workspace),
      batches_(axes, job, plan.batch_plan) {}

void Runner::run_rounds(zero::Weights& weights, zero::Reducer* reducer, double loss_scale) {
  const bool training = reducer != nullptr;
  const plan::Schedule& schedule = training ? plan_.training : plan_.evaluation;
  const plan::BatchPlan& batch_plan = batches_.batch_plan();
  const auto execute = [&](const std::vector<plan::Action>& actions, Index number) {
    if (actions.empty() || number < 0 || number >= batch_plan.rounds()) return;
    Executor executor{schedule.memory, workspace(),   weights,
                      reducer,         kernels_,      clock_,
                      pipe_,           tensor_group_, batch_plan.round(number)};
    if (axes_.data().rank() < executor.round.active_ranks)
      executor.batch = batches_.micro_batch(number, training, loss_scale);
    for (const plan::Action& action : actions) std::visit(executor, action);
  };
  for (Index tick = 0; tick < batch_plan.rounds() + schedule.lag; ++tick) {
    execute(schedule.forward, tick);
    execute(schedule.backward, tick - schedule.lag);
  }
  execute(schedule.closing, batch_plan.rounds() - 1);
}

Loss Runner::train(zero::Weights& weights, zero::Reducer& reducer, const ReadSample& read, Range samples,
                   double loss_scale) {
  clock_.time(Phase::data, [&] { batches_.load(read, samples); });
  run_rounds(weights, &reducer, loss_scale);
  Loss loss;
  clock_.time(Phase::reduce, [&] { batches_.add_losses(loss); });
  return loss;
}

Loss Runner::evaluate(zero::Weights& weights, const ReadSample& read, Range samples) {
  Loss loss;
  for (Index first = samples.begin; first < samples.end; first += job_.train.global_batch) {
    batches_.load(read, {first, std::min(first + job_.train.global_batch, samples.end)});
    run_rounds(weights, nullptr, 1);
    batches_.add_losses(loss);
  }
  return loss;
}

}  // namespace lockstep::engine

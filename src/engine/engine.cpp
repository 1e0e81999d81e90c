#include "engine/engine.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep::engine {

Engine::Engine(const comm::Communicator& ranks, const Job& job, const plan::Plan& plan,
               const ops::Kernels& kernels, PhaseClock& clock)
    : job_(job),
      plan_(plan),
      clock_(clock),
      axes_(ranks, plan.mesh),
      transport_(ranks, plan.topology, plan.message_memory(), kernels),
      runner_(axes_, transport_, job, plan, kernels, clock,
              transport_.allocate("train::workspace", plan.memory().workspace)),
      state_(axes_, transport_, plan.sharding, job.optimizer, kernels),
      reducer_(plan.reducer->start(axes_, transport_, state_)) {}

store::ShardedState Engine::saved_state() const {
  store::ShardedState tensors = state_.saved_state();
  std::ranges::copy(reducer_->saved_state(), std::back_inserter(tensors));
  return tensors;
}

Gradient Engine::compute_gradient(const ReadSample& read, Range samples, double loss_scale,
                                  optim::Progress done) {
  Loss loss;
  std::optional<std::span<const double>> squares;
  while (!squares) {
    reducer_->begin_step(done, loss_scale);
    loss = runner_.train(state_.weights(), *reducer_, read, samples, loss_scale);
    clock_.time(Phase::reduce, [&] { squares = reducer_->end_step(); });
  }
  const double sum_to_mean = plan_.tokens_per_micro_batch / (std::max<Index>(loss.targets, 1) * loss_scale);
  const double norm = std::sqrt(std::accumulate(squares->begin(), squares->end(), 0.0)) * sum_to_mean;
  return {loss.mean(), loss.targets, norm, sum_to_mean, *squares};
}

void Engine::update(const Gradient& gradient, optim::Progress done) {
  const optim::Update update(job_.optimizer, done, gradient.sum_to_mean, gradient.norm);
  clock_.time(Phase::reduce, [&] { reducer_->exchange(update); });
  const plan::Schedule& schedule = plan_.training;
  clock_.time(Phase::update,
              [&] { reducer_->apply(update, schedule.memory.at(schedule.update, runner_.workspace())); });
  clock_.time(Phase::gather, [&] { state_.share_update(); });
}

Loss Engine::evaluate(const ReadSample& read, Range samples) {
  Loss loss;
  clock_.time(Phase::validate, [&] { loss = runner_.evaluate(state_.weights(), read, samples); });
  return loss;
}

}  // namespace lockstep::engine

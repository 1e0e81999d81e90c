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
      state_(axes_, transport_, plan.sharding, kernels) {}

Gradient Engine::compute_gradient(const ReadSample& read, Range samples, double loss_scale,
                                  optim::Progress done) {
  state_.gradients().keep_local(optim::compresses(job_.optimizer, done));
  const Loss loss = runner_.train(state_.weights(), state_.gradients(), read, samples, loss_scale);
  Gradient gradient{
      .loss = loss.mean(),
      .targets = loss.targets,
      .sum_to_mean = plan_.tokens_per_micro_batch / (std::max<Index>(loss.targets, 1) * loss_scale)};
  clock_.time(Phase::reduce, [&] { gradient.squared_norms = state_.squared_norms(); });
  const double squares = std::accumulate(gradient.squared_norms.begin(), gradient.squared_norms.end(), 0.0);
  gradient.norm = std::sqrt(squares) * gradient.sum_to_mean;
  return gradient;
}

void Engine::update(const Gradient& gradient, optim::Progress done) {
  const optim::Update update(job_.optimizer, done, gradient.sum_to_mean, gradient.norm,
                             plan_.batch_plan.ranks);
  if (update.is_compressed()) clock_.time(Phase::reduce, [&] { state_.exchange_signs(update); });
  if (update.measures()) clock_.time(Phase::update, [&] { state_.measure(update); });
  const plan::Schedule& schedule = plan_.training;
  clock_.time(Phase::update,
              [&] { state_.update(update, schedule.memory.at(schedule.update, runner_.workspace())); });
  clock_.time(Phase::gather, [&] { state_.share_update(); });
}

Loss Engine::evaluate(const ReadSample& read, Range samples) {
  Loss loss;
  clock_.time(Phase::validate, [&] { loss = runner_.evaluate(state_.weights(), read, samples); });
  return loss;
}

}  // namespace lockstep::engine

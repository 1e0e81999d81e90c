#include "engine/engine.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>

namespace lockstep::engine {

using namespace plan::action;

namespace {

// What a repeated round leaves out.
template <class Action>
constexpr bool kAddsUpGradients = std::is_same_v<Action, FetchSum> || std::is_same_v<Action, ReleaseSum> ||
                                  std::is_same_v<Action, SendGradient> ||
                                  std::is_same_v<Action, FinishGradient> || std::is_same_v<Action, JoinTied>;

}  // namespace

// Carries out the actions of one round. Each overload's name says in which phase its time counts.
struct Engine::Executor {
  Engine& engine;
  const plan::MemoryPlan& memory;
  zero::Round round;
  // Two stages must launch their messages in one order, or NCCL may deadlock. Where activations would cross
  // gradients, they wait here until those have been received. Null where none cross.
  Memory* crossing;
  model::MicroBatch batch;
  PassChecksums* checksums;  // null unless the round is audited
  bool is_repeat;
  // If not, it sits the round out, and only serves its shards and its experts.
  bool has_batch = engine.axes_.data().rank() < round.active_ranks;
  zero::Weights& weights = engine.state_.weights();
  zero::Reducer& reducer = *engine.reducer_;
  comm::Pipe& pipe = engine.pipe_;

  Memory at(Slot slot) const { return memory.at(slot, engine.workspace_, round.number); }

  void gather(const Prefetch& a) const { weights.prefetch(a.group, at(a.weights)); }
  void gather(const Acquire& a) const { weights.acquire(a.group); }
  void gather(const Release& a) const { weights.release(a.group); }

  void reduce(const FetchSum& a) const { reducer.fetch_sum(a.group, round, at(a.sum)); }
  void reduce(const ReleaseSum& a) const { reducer.release_sum(a.group); }
  void reduce(const BeginGradient& a) const { reducer.begin(a.group, round, at(a.gradient)); }
  void reduce(const SendGradient& a) const { reducer.send(a.group, at(a.message), at(a.sum)); }
  void reduce(const FinishGradient& a) const { reducer.finish(a.group); }

  void pipeline(const Send& a) const {
    if (!has_batch) return;
    if (crossing == nullptr || a.direction == comm::Direction::backward)
      return pipe.send(a.direction, at(a.bytes));
    *crossing = at(a.bytes);
  }
  void pipeline(const AwaitSent& a) const { pipe.await_sent(a.direction); }
  void pipeline(const Receive& a) const {
    if (has_batch) pipe.receive(a.direction, at(a.bytes));
    if (crossing != nullptr && !crossing->empty())
      pipe.send(comm::Direction::forward, std::exchange(*crossing, {}));
  }
  void pipeline(const JoinTied& a) const { reducer.join(a.group, pipe.ends(), at(a.message)); }

  void audit(const SendGradient& a) const {
    checksums->add_gradient(a.group, reducer.gradients(), engine.axes_.data().rank(), round);
  }
  void audit(const Compute& a, const model::Pass& pass) const {
    checksums->add_pass(a, pass, at(a.backward ? a.d_input : a.output), has_batch);
  }

  template <class Action>
  void operator()(const Action& action) const {
    if constexpr (requires { audit(action); }) {
      if (checksums != nullptr) engine.clock_.time(Phase::audit, [&] { audit(action); });
    }
    if (kAddsUpGradients<Action> && is_repeat) return;
    if constexpr (requires { gather(action); }) {
      engine.clock_.time(Phase::gather, [&] { gather(action); });
    } else if constexpr (requires { reduce(action); }) {
      engine.clock_.time(Phase::reduce, [&] { reduce(action); });
    } else if constexpr (requires { pipeline(action); }) {
      engine.clock_.time(Phase::pipeline, [&] { pipeline(action); });
    } else if (has_batch || engine.expert_group_) {
      const model::Pass pass{.kernels = engine.kernels_,
                             .batch = batch,
                             .weights = weights.tensors(),
                             .gradients = reducer.gradients(),
                             .peers = engine.tensor_group_,
                             .expert_peers = engine.expert_group_.get()};
      engine.clock_.time(action.backward ? Phase::backward : Phase::forward,
                         [&] { action.run(pass, std::bind_front(&Executor::at, this), has_batch); });
      if (checksums != nullptr) engine.clock_.time(Phase::audit, [&] { audit(action, pass); });
    }
  }
};

Engine::Engine(const comm::Communicator& ranks, const Job& job, const plan::Plan& plan,
               const ops::Kernels& kernels, PhaseClock& clock)
    : job_(job),
      plan_(plan),
      kernels_(kernels),
      clock_(clock),
      axes_(ranks, plan.mesh),
      transport_(ranks, plan.topology, plan.message_memory(), kernels),
      workspace_(transport_.allocate("train::workspace", plan.memory().workspace)),
      tensor_group_(plan.mesh.tensor > 1 ? &transport_.collectives(axes_.tensor()) : nullptr),
      expert_group_(plan.mesh.expert > 1
                        ? comm::make_all_to_all(axes_.expert(), transport_, job.model.experts.count)
                        : nullptr),
      pipe_(axes_, transport_),
      batches_(axes_, job, plan),
      state_(axes_, transport_, plan.sharding, job.optimizer, kernels),
      reducer_(plan.reducer->start(axes_, transport_, state_)) {
  if (!plan.muon.batches().empty()) muon_.emplace(plan.muon, axes_, transport_, state_, update_workspace());
}

store::ShardedState Engine::saved_state() const {
  store::ShardedState tensors = state_.saved_state();
  reducer_->add_saved_state(tensors);
  return tensors;
}

void Engine::run_rounds(const plan::Schedule& schedule, double loss_scale, PassChecksums* audited,
                        bool is_repeat) {
  if (audited != nullptr) audited->clear();
  const plan::BatchPlan& batch_plan = batches_.batch_plan();
  Memory held;
  Memory* crossing = nullptr;
  const auto execute = [&](const std::vector<plan::Action>& actions, Index number) {
    if (actions.empty() || number < 0 || number >= batch_plan.rounds()) return;
    const Executor executor{
        *this,
        schedule.memory,
        batch_plan.round(number),
        crossing,
        batches_.micro_batch(number, /*training=*/&schedule == &plan_.training, loss_scale),
        number == 0 ? audited : nullptr,
        is_repeat};
    for (const plan::Action& action : actions) std::visit(executor, action);
  };
  for (Index tick = 0; tick < batch_plan.rounds() + schedule.lag; ++tick) {
    if (kernels_.target() != ops::Target::cpu && schedule.lag > 0 && tick == schedule.lag) crossing = &held;
    execute(schedule.forward, tick);
    execute(schedule.backward, tick - schedule.lag);
  }
  execute(schedule.closing, batch_plan.rounds() - 1);
}

Gradient Engine::compute_gradient(const ReadSample& read, Range samples, double loss_scale,
                                  optim::Progress done, PassChecksums* audited) {
  clock_.time(Phase::data, [&] { batches_.load(read, samples); });
  std::optional<std::span<const double>> squares;
  Loss loss;
  int passes = 0;
  for (; !squares; ++passes) {
    reducer_->begin_step(done, batches_.batch_plan().micro_batches, loss_scale);
    run_rounds(plan_.training, loss_scale, audited);
    clock_.time(Phase::reduce, [&] {
      Batches::Totals totals = batches_.own_totals();
      squares = reducer_->end_step(totals);
      loss = batches_.loss_of(totals);
    });
  }
  const double sum_to_mean = plan_.tokens_per_micro_batch / (std::max<Index>(loss.targets, 1) * loss_scale);
  double squared_norm = 0;
  for (model::ParameterId id = 0; id < std::ssize(*squares); ++id)
    squared_norm +=
        plan_.model.parameters[id].optimizer_group == model::OptimizerGroup::balance ? 0 : (*squares)[id];
  const double norm = std::sqrt(squared_norm) * sum_to_mean;
  return {loss.mean(),
          loss.targets,
          norm,
          sum_to_mean,
          *squares,
          loss,
          passes > 1,
          batches_.add_up_loads(),
          reducer_->checksums()};
}

void Engine::update(const Gradient& gradient, optim::Progress done) {
  const optim::Update update(job_.optimizer, done, gradient.sum_to_mean, gradient.norm);
  clock_.time(Phase::reduce, [&] { reducer_->exchange(update); });
  clock_.time(Phase::update, [&] {
    if (muon_) muon_->run(update, reducer_->sums());
    reducer_->apply(update, update_workspace());
  });
  clock_.time(Phase::gather, [&] { state_.share_update(); });
}

void Engine::repeat_round(const ReadSample& read, Range samples, double loss_scale, int replica,
                          PassChecksums& checksums) {
  samples.end = std::min(samples.end, samples.begin + plan_.mesh.data * job_.train.micro_batch);
  batches_.load(read, samples, /*by_target=*/false, replica);
  run_rounds(plan_.training, loss_scale, &checksums, /*is_repeat=*/true);
  add_up_losses();  // which waits for the device, and reports a sample that could not be read
}

Loss Engine::add_up_losses() {
  Batches::Totals totals = batches_.own_totals();
  axes_.all().all_reduce(std::span<ExactSum>(totals), "the losses");
  return batches_.loss_of(totals);
}

Loss Engine::evaluate(const ReadSample& read, Range samples, std::vector<float>* each) {
  Loss loss;
  clock_.time(Phase::validate, [&] {
    for (Index first = samples.begin; first < samples.end; first += job_.train.global_batch) {
      batches_.load(read, {first, std::min(first + job_.train.global_batch, samples.end)},
                    /*by_target=*/each != nullptr);
      run_rounds(plan_.evaluation, 1);
      loss += add_up_losses();
      if (each != nullptr) batches_.append_target_losses(*each);
    }
  });
  return loss;
}

std::vector<double> Engine::log_probabilities(std::span<const data::Passage> passages) {
  // Beyond that length, how a token is rotated depends on what follows it.
  const model::Settings& model = job_.model;
  const data::PackedPassages samples(
      passages, model.sequence, model.rotates_by_length() ? model.rotary_original_positions : model.sequence);
  std::vector<float> losses;
  evaluate(std::bind_front(&data::Samples::read, &samples), {0, samples.count()}, &losses);
  return samples.log_probabilities(losses);
}

}  // namespace lockstep::engine

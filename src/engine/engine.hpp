#pragma once

#include <cmath>
#include <optional>
#include <span>

#include "comm/all_to_all.hpp"
#include "data/passages.hpp"
#include "engine/batches.hpp"
#include "engine/pass_checksums.hpp"
#include "engine/phases.hpp"
#include "zero/muon.hpp"

namespace lockstep::engine {

// Of the mean loss over a global batch.
struct Gradient {
  double loss;
  Index targets;
  double norm;
  double sum_to_mean;                     // undoes the loss scale too
  std::span<const double> squared_norms;  // of the sum over micro-batches, by ParameterId
  Loss metrics;
  bool was_repeated;                         // on other grids
  std::span<const LayerLoad> loads;          // until the next step
  std::span<const std::uint64_t> checksums;  // of the same sum, by ParameterId

  // Otherwise the step is skipped.
  bool is_usable() const { return targets > 0 && std::isfinite(loss) && std::isfinite(norm); }
};

// Carries out a plan. It allocates all its memory at once, and every call is collective.
class Engine {
 public:
  // The arguments must outlive it.
  Engine(const comm::Communicator& ranks, const Job& job, const plan::Plan& plan, const ops::Kernels& kernels,
         PhaseClock& clock);
  // What is in flight ends before its memory does.
  ~Engine() { transport_.finish(); }

  zero::State& state() { return state_; }
  Batches& batches() { return batches_; }
  const zero::Reducer& reducer() const { return *reducer_; }
  // All that a checkpoint holds of it. That refers to its memory.
  store::ShardedState saved_state() const;

  // A training step is these two, on at most train.global_batch samples. Weights and moments change only in
  // the second. `audited` gets the checksums of the first round.
  Gradient compute_gradient(const ReadSample& read, Range samples, double loss_scale = 1,
                            optim::Progress done = {}, PassChecksums* audited = nullptr);
  void update(const Gradient& gradient, optim::Progress done);

  // That first round alone, in which this rank takes the micro-batch of the data-parallel rank `replica`.
  // Nothing is added up, but it spoils a gradient that awaits its update.
  void repeat_round(const ReadSample& read, Range samples, double loss_scale, int replica,
                    PassChecksums& checksums);

  // Any number of samples, without dropout. With `each`, the
  // loss is the cross-entropy whatever the objective, and that of every target is appended there.
  Loss evaluate(const ReadSample& read, Range samples, std::vector<float>* each = nullptr);
  // Of each passage. None may be longer than a sample.
  std::vector<double> log_probabilities(std::span<const data::Passage> passages);

 private:
  struct Executor;

  void run_rounds(const plan::Schedule& schedule, double loss_scale, PassChecksums* audited = nullptr,
                  bool is_repeat = false);
  Loss add_up_losses();
  Memory update_workspace() const { return plan_.training.memory.at(plan_.training.update, workspace_); }

  const Job& job_;
  const plan::Plan& plan_;
  const ops::Kernels& kernels_;
  PhaseClock& clock_;
  comm::Axes axes_;
  comm::Transport transport_;
  Memory workspace_;
  comm::Collectives* tensor_group_;               // null unless layers are split
  std::unique_ptr<comm::AllToAll> expert_group_;  // null unless the experts are divided
  comm::Pipe pipe_;
  Batches batches_;
  zero::State state_;
  std::unique_ptr<zero::Reducer> reducer_;
  std::optional<zero::Muon> muon_;
};

}  // namespace lockstep::engine

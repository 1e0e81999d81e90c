#pragma once

#include <optional>
#include <string>

#include "batch/stop_rules.hpp"
#include "engine/engine.hpp"
#include "engine/fingerprint.hpp"
#include "logging/recorder.hpp"
#include "logging/summary.hpp"
#include "optim/loss_scale.hpp"
#include "store/checkpoints.hpp"
#include "train/audit.hpp"
#include "train/spikes.hpp"
#include "train/stragglers.hpp"
#include "train/validation.hpp"

namespace lockstep::train {

// What the loop works with, and does not own.
struct LoopContext {
  const comm::Communicator& ranks;
  const batch::Nodes& nodes;
  const Log& log;
  const Job& job;
  const plan::Plan& plan;
  const plan::Machine& machine;
  const Data& data;
  std::span<const data::Task> tasks;
  engine::Engine& engine;
  engine::PhaseClock& clock;
  const store::ShardedState& state;
  store::Checkpoints& checkpoints;
  logging::Recorder& recorder;
  batch::StopRules& stop_rules;
  store::RunDirectory& directory;
  double start_seconds;  // that it took to come this far, as it will in the next phase
};

// Why a loop has ended.
struct LoopEnd {
  enum class Kind { finished, stopped, phase_over, spike };
  Kind kind;
  std::optional<batch::Stop> stop;  // if it has stopped
};

// The loop of a run, within one phase: step, validate, record, save, and see whether to stop.
class TrainingLoop : private LoopContext {
 public:
  // `position` says where the run stands, and is the header of the checkpoints to come.
  TrainingLoop(const LoopContext& context, store::CheckpointHeader position);

  // Does at least one step. It saves the last, also before an error in the data, but not after a spike.
  LoopEnd run();

  const store::CheckpointHeader& position() const { return position_; }
  // Collective: summary.json, of the attempt so far.
  logging::Summary write_summary() const;

 private:
  // A step that the run cannot go on from.
  struct Failure {
    std::string finding, remedy;
  };

  LoopEnd loop();
  logging::StepReport train_one_step();
  engine::Gradient compute_gradient(Range samples, double scale);
  void review_checkpoint(const engine::Gradient& gradient);
  bool accept(const engine::Gradient& gradient);
  void watch_health();
  bool must_go_back(SpikeVerdict verdict);
  void validate(const Validation::Due& due, logging::StepReport& report);
  void validate_first_weights();
  bool saves_as_best() const;
  bool ends_phase() const;
  batch::Durations durations(const logging::MetricsRow& row, bool is_about_to_save) const;
  void begin_save(bool is_timed);
  void note_save(std::optional<double> seconds);
  void finish_save();
  void save_last_step();
  [[noreturn]] void give_up(const Failure& failure);
  [[noreturn]] void end_for(const Fault& fault);

  store::CheckpointHeader position_;
  optim::LossScale loss_scale_;
  engine::ReadSample read_;
  Validation validation_;
  engine::Fingerprint fingerprint_;
  Auditor auditor_;
  StragglerWatch stragglers_;
  std::optional<Failure> failure_;
  Index saved_step_;
  Index validated_step_ = -1;
  store::Validated better_;  // the latest validation that beat the best checkpoint's
  Index warned_since_ = -1;  // the healthy checkpoint that the last warning named
  logging::RankTotals totals_;
  Index next_summary_ = 10;  // in steps of this attempt
};

}  // namespace lockstep::train

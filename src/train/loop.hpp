#pragma once

#include <optional>
#include <string>

#include "batch/stop_rules.hpp"
#include "engine/engine.hpp"
#include "logging/recorder.hpp"
#include "logging/summary.hpp"
#include "optim/loss_scale.hpp"
#include "store/checkpoints.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// What the loop works with, and does not own.
struct LoopContext {
  const comm::Communicator& ranks;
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
};

// The loop of a run: step, validate, record, save, and see whether to stop.
class TrainingLoop : private LoopContext {
 public:
  // `position` says where the run stands, and is the header of the checkpoints to come.
  TrainingLoop(const LoopContext& context, store::CheckpointHeader position);

  // Does at least one step, and saves the last, also before an error in the data. Returns why it stopped, or
  // nothing if the run is finished.
  std::optional<batch::Stop> run();

  const store::CheckpointHeader& position() const { return position_; }
  // Collective: summary.json, of the attempt so far.
  logging::Summary write_summary() const;

 private:
  // Their samples; empty for one that is not due.
  struct Evaluations {
    Range periodic, closing, test;
    bool scores_tasks = false;
  };

  std::optional<batch::Stop> loop();
  logging::StepReport train_one_step();
  void review_checkpoint(const engine::Gradient& gradient);
  bool accept(const engine::Gradient& gradient);
  void watch_health();
  Evaluations plan_evaluations() const;
  Range samples_of(const HeldOut& set, Index first) const;
  void check_samples(const Evaluations& planned) const;
  void evaluate(logging::StepReport& report, const Evaluations& planned);
  void validate_first_weights();
  std::vector<data::TaskScore> score_tasks();
  std::uint64_t hash_of_validation() const;
  bool saves_as_best() const;
  std::optional<float> loss_over(const HeldOut& set, Range samples, engine::Loss* metrics = nullptr);
  batch::Durations durations(const logging::MetricsRow& row, bool is_about_to_save) const;
  void begin_save(bool is_timed);
  void note_save(std::optional<double> seconds);
  void finish_save();
  void save_last_step();
  [[noreturn]] void give_up(const std::string& finding, std::string_view remedy);

  store::CheckpointHeader position_;
  optim::LossScale loss_scale_;
  engine::ReadSample read_;
  Index saved_step_;
  Index validated_step_ = -1;
  store::Validated better_;  // the latest validation that beat the best checkpoint's
  Index warned_since_ = -1;  // the healthy checkpoint that the last warning named
  double longest_validation_ = 0;
  double task_seconds_ = 0;
  logging::RankTotals totals_;
  Index next_summary_ = 10;  // in steps of this attempt
};

}  // namespace lockstep::train

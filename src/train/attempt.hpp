#pragma once

#include <optional>
#include <string>

#include "batch/stop_rules.hpp"
#include "optim/loss_scale.hpp"
#include "store/checkpoints.hpp"
#include "train/data.hpp"
#include "train/observers.hpp"
#include "train/stepper.hpp"
#include "train/summary.hpp"

namespace lockstep::train {

// The loop of a run: step, validate, record, save, and see whether to stop.
class Attempt {
 public:
  struct Parts {
    const comm::Communicator& ranks;
    const Log& log;
    const Job& job;
    const Plan& plan;
    const Machine& machine;
    const Data& data;
    Stepper& stepper;
    PhaseClock& clock;
    const store::ShardedState& state;
    store::Checkpoints& checkpoints;
    Recorder& recorder;
    batch::StopRules& stop_rules;
    store::RunDirectory& directory;
  };

  // `position` says where the run stands, and is the header of the checkpoints to come.
  Attempt(const Parts& parts, store::CheckpointHeader position);

  // Does at least one step, and saves the last, also before an error in the data. Returns why it stopped, or
  // nothing if the run is finished.
  std::optional<batch::Stop> run();

  const store::CheckpointHeader& position() const { return position_; }
  // Collective: summary.json, of the attempt so far.
  Summary write_summary() const;

 private:
  // Their samples; empty for one that is not due.
  struct Evaluations {
    Range periodic, closing, test;
  };

  std::optional<batch::Stop> loop();
  StepReport train_one_step();
  optim::Progress progress() const;
  void review_checkpoint(const Gradient& gradient);
  bool accept(const Gradient& gradient);
  void watch_health();
  Evaluations plan_evaluations() const;
  void check_samples(const Evaluations& planned) const;
  void evaluate(StepReport& report, const Evaluations& planned);
  std::optional<float> loss_over(const HeldOut& set, Range samples,
                                 std::optional<double>* accuracy = nullptr);
  batch::Durations durations(const store::MetricsRow& row, bool is_about_to_save) const;
  void begin_save(bool is_timed);
  void note_save(std::optional<double> seconds);
  void finish_save();
  void save_last_step();
  [[noreturn]] void give_up(const std::string& finding, std::string_view remedy);

  Parts parts_;
  store::CheckpointHeader position_;
  optim::LossScale loss_scale_;
  ReadSample read_;
  Index saved_step_;
  Index validated_step_ = -1;
  Index warned_since_ = -1;  // the healthy checkpoint that the last warning named
  double longest_validation_ = 0;
  Tally tally_;
  Index next_summary_ = 10;  // in steps of this attempt
};

}  // namespace lockstep::train

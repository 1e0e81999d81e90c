#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "batch/stop_rules.hpp"
#include "optim/loss_scale.hpp"
#include "store/checkpoints.hpp"
#include "store/metrics.hpp"
#include "train/data.hpp"
#include "train/observer.hpp"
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
    store::Metrics& metrics;
    std::span<const std::unique_ptr<Observer>> observers;
    batch::StopRules& stop_rules;
    store::RunDirectory& directory;
  };

  // `position` says where the run stands, and is the header of the checkpoints to come.
  Attempt(const Parts& parts, store::CheckpointHeader position);

  // Does at least one step, and saves the last. Returns why it stopped, or nothing if the run is finished.
  std::optional<batch::Stop> run();

  Index step() const { return position_.step; }
  // Collective: summary.json, of the attempt so far.
  Summary write_summary() const;

 private:
  std::optional<batch::Stop> loop();
  StepReport train_one_step();
  optim::Progress progress() const;
  bool accept(const Gradient& gradient);
  void evaluate(StepReport& report, bool finished);
  Loss loss_over(const ReadSample& read, Range samples, std::string_view split);
  batch::Durations durations(const store::MetricsRow& row) const;
  void begin_save();
  [[noreturn]] void give_up(const std::string& finding, std::string_view remedy);

  Parts parts_;
  store::CheckpointHeader position_;
  optim::LossScale loss_scale_;
  Index saved_step_;
  double longest_validation_ = 0;
  Tally tally_;
  Index next_summary_ = 10;  // in steps of this attempt
};

}  // namespace lockstep::train

#pragma once

#include "plan/job.hpp"

namespace lockstep::plan {

// The global batch of each step: train.global_batch, after Megatron's ramp-up if there is one.
class BatchSizes {
 public:
  // Steps and samples count from where the run has had `done` samples.
  explicit BatchSizes(const TrainSettings& settings, Index done = 0)
      : full_(settings.global_batch), rampup_(settings.rampup), done_(done) {}

  // Of the step that begins after `samples` samples.
  Index after(Index samples) const;
  // The samples of the first `steps` steps.
  Index samples_in(Index steps) const;
  // The whole steps in `samples` samples.
  Index steps_in(Index samples) const;

 private:
  struct Position {
    Index steps = 0;
    Index samples = 0;
  };
  // As far as whole steps go within both limits.
  Position advance(Position limit) const;

  Index full_;
  Rampup rampup_;
  Index done_;
};

// The step at which a run ends that is at `step` with `samples`: train.steps, or what train.samples or
// train.epochs leave to do with today's batch. Its data holds `epoch` samples, and has given `of_blend`.
Index steps_of(const TrainSettings& train, Index step, Index samples, Index epoch, Index of_blend);

}  // namespace lockstep::plan

#pragma once

#include "train/settings.hpp"

namespace lockstep::train {

// The global batch of each step: train.global_batch, after Megatron's ramp-up if there is one.
class BatchSizes {
 public:
  explicit BatchSizes(const Settings& settings) : full_(settings.global_batch), rampup_(settings.rampup) {}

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
};

}  // namespace lockstep::train

#pragma once

#include "core/loss_scale_state.hpp"
#include "core/precision.hpp"
#include "optim/settings.hpp"

namespace lockstep::optim {

// What the loss is multiplied by, so that small gradients survive in fp16; 1 in the other precisions.
// It moves as DeepSpeed's does under ZeRO.
class LossScale {
 public:
  // `saved` is the state at the end of the last step. It is left as it was made in a new run.
  LossScale(const ScaleSettings& settings, Precision precision, const LossScaleState& saved);

  const LossScaleState& state() const { return state_; }
  double value() const { return state_.scale; }

  void after_clean_step();
  // After a gradient that is not finite. Returns whether to skip the step and go on: not if the scale cannot
  // fall any further, or if it is fixed and a whole window of steps has been skipped.
  [[nodiscard]] bool after_overflow();

 private:
  bool is_dynamic() const { return scales_ && settings_.fixed == 0; }

  ScaleSettings settings_;
  bool scales_;
  LossScaleState state_;
};

}  // namespace lockstep::optim

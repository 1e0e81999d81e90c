#include "optim/loss_scale.hpp"

#include <algorithm>

namespace lockstep::optim {

LossScale::LossScale(const ScaleSettings& settings, Precision precision, const LossScaleState& saved)
    : settings_(settings), scales_(precision == Precision::fp16), state_(scales_ ? saved : LossScaleState{}) {
  if (scales_ && !is_dynamic()) state_.scale = settings.fixed;
  if (is_dynamic() && saved == LossScaleState{}) state_.scale = settings.initial;
}

void LossScale::after_clean_step() {
  if (!scales_) return;
  const Index clean_before = state_.clean_steps++;
  state_.overflows_in_a_row = 0;
  if (!is_dynamic()) return;
  const bool grows = clean_before > 0 && clean_before % settings_.window == 0;
  if (grows) state_.scale *= 2;
  if (grows || settings_.consecutive_hysteresis) state_.overflows_forgiven = 0;
}

bool LossScale::after_overflow() {
  if (!scales_) return false;
  state_.clean_steps = 0;
  ++state_.overflows_in_a_row;
  if (!is_dynamic()) return state_.overflows_in_a_row <= settings_.window;
  if (state_.overflows_forgiven + 1 < settings_.hysteresis) {
    ++state_.overflows_forgiven;
    return true;
  }
  if (state_.scale <= settings_.minimum) return false;
  state_.scale = std::max(state_.scale / 2, settings_.minimum);
  return true;
}

}  // namespace lockstep::optim

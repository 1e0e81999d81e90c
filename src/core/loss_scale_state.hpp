#pragma once

#include "core/index.hpp"

namespace lockstep {

// All that the loss scale carries from one step to the next, and a checkpoint from one job to the next.
struct LossScaleState {
  double scale = 1;
  Index clean_steps = 0;  // since the last overflow
  Index overflows_in_a_row = 0;
  Index overflows_forgiven = 0;  // against the hysteresis

  bool operator==(const LossScaleState&) const = default;
};

}  // namespace lockstep

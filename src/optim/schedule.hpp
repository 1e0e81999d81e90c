#pragma once

#include "optim/settings.hpp"

namespace lockstep::optim {

// What has been applied so far. A skipped step counts in neither.
struct Progress {
  Index updates = 0;
  Index samples = 0;
};

// The rate of the next update.
double learning_rate(const Settings& settings, Progress done);

// The pace that keeps the rate where `before` has it after `updates`, for a decay that ends at `decay_steps`.
Pace pace_to(Index decay_steps, const Settings& before, Index updates);

}  // namespace lockstep::optim

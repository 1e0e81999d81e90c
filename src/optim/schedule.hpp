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

}  // namespace lockstep::optim

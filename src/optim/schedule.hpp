#pragma once

#include "optim/settings.hpp"

namespace lockstep::optim {

// The rate of the update that follows `updates_done` others. As in Megatron, a warm-up starts from 0.
double learning_rate(const Settings& settings, Index updates_done);

}  // namespace lockstep::optim

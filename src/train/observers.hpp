#pragma once

#include <memory>
#include <vector>

#include "core/log.hpp"
#include "store/checkpoint_header.hpp"
#include "train/machine.hpp"
#include "train/observer.hpp"
#include "train/plan.hpp"

namespace lockstep::train {

// The logs and plots that [run] asks for, in an attempt that begins at `start`.
std::vector<std::unique_ptr<Observer>> make_observers(const Log& log, const Job& job, const Plan& plan,
                                                      const Machine& machine,
                                                      const store::CheckpointHeader& start);

}  // namespace lockstep::train

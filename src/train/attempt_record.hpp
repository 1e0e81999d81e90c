#pragma once

#include <filesystem>

#include "train/machine.hpp"

namespace lockstep::train {

// On the root. Adds this attempt to attempts.csv, which says who computed each row of metrics.csv: so an
// attempt that died before its first save goes from both.
void record_attempt(const std::filesystem::path& run, Index resumed_step, int ranks, const Machine& machine);

}  // namespace lockstep::train

#pragma once

#include <filesystem>

#include "plan/machine.hpp"

namespace lockstep::logging {

// On the root. Adds this attempt to attempts.csv, which says who computed each row of metrics.csv: so an
// attempt that died before its first save goes from both.
void record_attempt(const std::filesystem::path& run, Index resumed_step, int ranks,
                    const plan::Machine& machine);

}  // namespace lockstep::logging

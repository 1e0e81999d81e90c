#pragma once

#include <optional>
#include <string_view>

#include "core/index.hpp"
#include "core/log.hpp"

// What the scheduler tells a job.
namespace lockstep::batch {

// Nothing unless the variable is set, and to a whole number.
std::optional<Index> number_in_environment(const char* name);

// Nothing outside a Slurm job, or if the job has no limit. Warns if Slurm does not tell. It may ask the
// controller, so one rank should call it, once.
std::optional<double> seconds_left_in_slurm_job(const Log& log,
                                                std::string_view walltime_name = "run.walltime");

// Reads Slurm's [[DAYS-]HOURS:]MINUTES:SECONDS.
std::optional<Index> parse_slurm_duration(std::string_view text);

}  // namespace lockstep::batch

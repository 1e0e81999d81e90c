#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "batch/signals.hpp"
#include "comm/communicator.hpp"
#include "core/index.hpp"
#include "core/log.hpp"

namespace lockstep::batch {

struct StopLimits {
  std::filesystem::path run_dir;
  std::optional<double> walltime;  // seconds from the start of the process; if absent, Slurm is asked
  std::optional<Index> stop_after;
  std::optional<Index> stop_every;
};

struct Stop {
  bool by_user;        // the status is `stopped`, and otherwise `paused`
  std::string reason;  // "rank 1 received SIGTERM"
};

// In seconds: the step just done, and the longest evaluation and save so far (estimates before the first).
struct Durations {
  double step;
  double evaluation;
  double save;
};

// Decides when a run saves and ends before its last step. All calls are collective, and give every rank the
// same answer. `step` is the number of steps done.
class StopRules {
 public:
  // Learns when the job ends, and logs it.
  StopRules(const comm::Communicator& ranks, const StopLimits& limits, const Log& log);

  // Time does not count here: every attempt gets to do one step.
  std::optional<Stop> before_start();
  std::optional<Stop> after_step(Index step, const Durations& durations);

 private:
  bool stop_file_seen();
  bool out_of_time(const Durations& durations);
  std::optional<Stop> vote(bool time_is_up);

  const comm::Communicator& ranks_;
  std::filesystem::path stop_file_;
  std::optional<Index> stop_after_, stop_every_;

  // Rank 0 alone watches the clock and the file. Times are seconds from the start of its process.
  std::optional<double> end_;
  double next_look_ = 0;
  double slow_step_ = 0;
};

}  // namespace lockstep::batch

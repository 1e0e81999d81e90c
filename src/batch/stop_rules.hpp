#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "batch/signals.hpp"
#include "comm/communicator.hpp"
#include "core/index.hpp"
#include "core/log.hpp"

namespace lockstep::batch {

struct StopLimits {
  std::vector<std::filesystem::path> stop_files;
  std::optional<double> walltime;  // seconds from the process's start; the scheduler's end holds if earlier
  std::optional<Index> stop_after;
  std::optional<Index> stop_every;
  std::optional<double> save_interval;  // seconds; 0: never; if absent, it follows the time that a save takes
  std::string_view walltime_name = "run.walltime";
};

struct Stop {
  bool by_user;        // the status is `stopped`, and otherwise `paused`
  std::string reason;  // "rank 1 received SIGTERM"
};

// In seconds: the step just done, the evaluation that follows the next, and a save, which is 0 until one has
// been timed.
struct Durations {
  double step;
  double evaluation;
  double save;
  bool is_saving;  // in the background, or about to
};

// In seconds: saving then takes 1% of the time, but comes at most once a minute.
double usual_save_interval(double save_seconds);

struct StopDecision {
  std::optional<Stop> stop;
  bool save_is_due = false;  // by the clock
};

// Decides when a run saves by the clock, and when it ends before its last step. All calls but `saved` are
// collective, and give every rank the same answer. `step` is the number of steps done.
class StopRules {
 public:
  // Learns when the job ends, and logs it.
  StopRules(const comm::Communicator& ranks, StopLimits limits, const Log& log);

  bool has_deadline() const { return has_deadline_; }
  // Time does not count here: every attempt gets to do one step.
  std::optional<Stop> before_start();
  StopDecision after_step(Index step, const Durations& durations);
  // The same after a piece of other work, which takes the place of the step in `durations`.
  StopDecision after_work(const Durations& durations);
  // Restarts the clock of the next save.
  void saved();

 private:
  std::optional<Index> stop_file_seen();
  bool out_of_time(const Durations& durations);
  bool save_is_due(const Durations& durations) const;
  StopDecision vote(Index mine);

  const comm::Communicator& ranks_;
  StopLimits limits_;
  bool has_deadline_ = false;
  // Rank 0 alone watches the clock and the files. Times are seconds from the start of its process.
  std::optional<double> end_;
  double next_look_ = 0;
  double slow_step_ = 0;
  double last_save_ = 0;
};

}  // namespace lockstep::batch

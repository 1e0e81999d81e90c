#include "batch/stop_rules.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <system_error>

#include "batch/slurm.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::batch {
namespace {

const Stopwatch kProcessAge;

// Each look for the STOP file is a call to a metadata server that the whole cluster shares.
constexpr double kSecondsBetweenLooks = 1;

// Each rank casts one number, and the largest wins. The user's wish outranks the rest, or a job script would
// resubmit the run. A signal's vote is kSignal + NSIG * (ranks above the voter) + its number.
constexpr Index kGoOn = 0;
constexpr Index kOutOfTime = 1;
constexpr Index kSignal = 2;
constexpr Index kStopFile = Index{1} << 62;

}  // namespace

StopRules::StopRules(const comm::Communicator& ranks, const StopLimits& limits, const Log& log)
    : ranks_(ranks),
      stop_file_(limits.run_dir / "STOP"),
      stop_after_(limits.stop_after),
      stop_every_(limits.stop_every) {
  if (!ranks.is_root()) return;
  end_ = limits.walltime;
  if (!end_) {
    if (const auto left = seconds_left_in_slurm_job(log)) end_ = kProcessAge.seconds() + *left;
  }
  if (end_) {
    log.line("The job ends in {}, says {}; the run will pause before that.",
             format_duration(std::max(0.0, *end_ - kProcessAge.seconds())),
             limits.walltime ? "run.walltime" : "Slurm");
  }
}

std::optional<Stop> StopRules::before_start() { return vote(/*time_is_up=*/false); }

std::optional<Stop> StopRules::after_step(Index step, const Durations& durations) {
  if (stop_after_ == step) return Stop{.by_user = true, .reason = fmt::format("run.stop_after = {}", step)};
  if (stop_every_ && step % *stop_every_ == 0)
    return Stop{.by_user = true, .reason = fmt::format("run.stop_every = {}", *stop_every_)};
  return vote(out_of_time(durations));
}

bool StopRules::stop_file_seen() {
  if (!ranks_.is_root() || kProcessAge.seconds() < next_look_) return false;
  next_look_ = kProcessAge.seconds() + kSecondsBetweenLooks;
  std::error_code unknown;
  return std::filesystem::exists(stop_file_, unknown);
}

bool StopRules::out_of_time(const Durations& durations) {
  if (!end_) return false;
  // Remembers a slow step for a few dozen steps, so that one hiccup does not cost hours of the allocation.
  slow_step_ = std::max(durations.step, 0.95 * slow_step_);
  // Going on costs a step, perhaps an evaluation, the rest of a save in the background, and the last save.
  const double work = slow_step_ + durations.evaluation + 2 * durations.save;
  // For the launcher's start and exit, and for the job script to resubmit.
  const double margin = std::min(0.05 * *end_, 60.0);
  return kProcessAge.seconds() + 1.5 * work + margin > *end_;
}

std::optional<Stop> StopRules::vote(bool time_is_up) {
  const Index last_rank = ranks_.size() - 1;
  Index mine = time_is_up ? kOutOfTime : kGoOn;
  if (const int signal = received_stop_signal()) mine = kSignal + NSIG * (last_rank - ranks_.rank()) + signal;
  if (stop_file_seen()) mine = kStopFile;

  const Index winner = ranks_.max(mine, "the decision whether to go on");
  if (winner == kGoOn) return std::nullopt;
  if (winner == kOutOfTime) return Stop{.by_user = false, .reason = "the job's time is nearly up"};
  if (winner == kStopFile) {
    return Stop{.by_user = true,
                .reason = fmt::format("{} exists (remove it to go on)", stop_file_.string())};
  }
  return Stop{.by_user = false,
              .reason = fmt::format("rank {} received {}", last_rank - (winner - kSignal) / NSIG,
                                    stop_signal_name(static_cast<int>((winner - kSignal) % NSIG)))};
}

}  // namespace lockstep::batch

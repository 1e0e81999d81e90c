#include "batch/stop_rules.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "batch/scheduler.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::batch {
namespace {

const Stopwatch kProcessAge;

// Each look for the STOP file is a call to a metadata server that the whole cluster shares.
constexpr double kSecondsBetweenLooks = 1;

// Each rank casts one number, and the largest wins. The user's request outranks the rest, or a job script
// would resubmit the run. A signal's vote is kSignal + NSIG * (ranks above the voter) + its number.
constexpr Index kGoOn = 0;
constexpr Index kSave = 1;
constexpr Index kOutOfTime = 2;
constexpr Index kSignal = 3;
constexpr Index kStopFile = Index{1} << 62;  // plus which one

}  // namespace

double usual_save_interval(double save_seconds) { return std::max(60.0, 100 * save_seconds); }

StopRules::StopRules(const comm::Communicator& ranks, StopLimits limits, const Log& log)
    : ranks_(ranks), limits_(std::move(limits)), last_save_(kProcessAge.seconds()) {
  if (ranks.is_root()) {
    std::string_view source;
    const auto consider = [&](std::optional<double> end, std::string_view name) {
      if (!end || (end_ && *end_ <= *end)) return;
      end_ = end;
      source = name;
    };
    consider(limits_.walltime, limits_.walltime_name);
    consider(number_in_environment("LOCKSTEP_TIME_LIMIT"), "the job script");
    if (const auto left = seconds_left_in_slurm_job(end_ ? Log(false) : log, limits_.walltime_name))
      consider(kProcessAge.seconds() + *left, "Slurm");
    if (end_) {
      log.line("The job ends in {}, says {}; the run will pause before that.",
               format_duration(std::max(0.0, *end_ - kProcessAge.seconds())), source);
    }
  }
  has_deadline_ = ranks.any(end_.has_value(), "the end of the job to be known");
}

std::optional<Stop> StopRules::before_start() { return vote(kGoOn).stop; }

StopDecision StopRules::after_step(Index step, const Durations& durations) {
  if (limits_.stop_after == step)
    return {Stop{.by_user = true, .reason = fmt::format("run.stop_after = {}", step)}};
  if (const std::optional<Index> every = limits_.stop_every; every && step % *every == 0)
    return {Stop{.by_user = true, .reason = fmt::format("run.stop_every = {}", *every)}};
  return after_work(durations);
}

StopDecision StopRules::after_work(const Durations& durations) {
  Durations ahead = durations;
  const bool is_due = save_is_due(durations);
  ahead.is_saving |= is_due;
  return vote(out_of_time(ahead) ? kOutOfTime : is_due ? kSave : kGoOn);
}

void StopRules::saved() { last_save_ = kProcessAge.seconds(); }

std::optional<Index> StopRules::stop_file_seen() {
  if (!ranks_.is_root() || kProcessAge.seconds() < next_look_) return std::nullopt;
  next_look_ = kProcessAge.seconds() + kSecondsBetweenLooks;
  for (Index which = 0; which < std::ssize(limits_.stop_files); ++which) {
    if (std::error_code unknown; std::filesystem::exists(limits_.stop_files[which], unknown)) return which;
  }
  return std::nullopt;
}

bool StopRules::save_is_due(const Durations& durations) const {
  const double interval = limits_.save_interval.value_or(usual_save_interval(durations.save));
  return ranks_.is_root() && interval > 0 && !durations.is_saving &&
         kProcessAge.seconds() - last_save_ >= interval;
}

bool StopRules::out_of_time(const Durations& durations) {
  if (!end_) return false;
  // Remembers a slow step for a few dozen steps, so that one hiccup does not cost hours of the allocation.
  slow_step_ = std::max(durations.step, 0.95 * slow_step_);
  // Going on costs a step, perhaps an evaluation, the rest of any save in the background, and the last save.
  const double work = slow_step_ + durations.evaluation + (durations.is_saving ? 2 : 1) * durations.save;
  // For the launcher's start and exit, and for the job script to resubmit.
  const double margin = std::min(0.05 * *end_, 60.0);
  return kProcessAge.seconds() + 1.5 * work + margin > *end_;
}

StopDecision StopRules::vote(Index mine) {
  const Index last_rank = ranks_.size() - 1;
  if (const int signal = received_stop_signal()) mine = kSignal + NSIG * (last_rank - ranks_.rank()) + signal;
  if (const std::optional<Index> which = stop_file_seen()) mine = kStopFile + *which;

  const Index winner = ranks_.max(mine, "the decision whether to go on");
  if (winner <= kSave) return {.save_is_due = winner == kSave};
  if (winner == kOutOfTime) return {Stop{.by_user = false, .reason = "the job's time is nearly up"}};
  if (winner >= kStopFile) {
    return {Stop{.by_user = true,
                 .reason = fmt::format("{} exists (remove it to go on)",
                                       limits_.stop_files[winner - kStopFile].string())}};
  }
  return {Stop{.by_user = false,
               .reason = fmt::format("rank {} received {}", last_rank - (winner - kSignal) / NSIG,
                                     stop_signal_name(static_cast<int>((winner - kSignal) % NSIG)))}};
}

}  // namespace lockstep::batch

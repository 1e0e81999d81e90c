#include "logging/recorder.hpp"

#include <fmt/chrono.h>

#include <ctime>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "core/version.hpp"
#include "logging/expert_log.hpp"
#include "logging/megatron_log.hpp"
#include "logging/plots.hpp"
#include "logging/report.hpp"
#include "logging/tensor_fingerprints.hpp"
#include "logging/validation_table.hpp"
#include "store/run_files.hpp"

namespace lockstep::logging {

Recorder::Recorder(const comm::Communicator& ranks, const store::RunDirectory& directory, const Log& log,
                   const Job& job, const plan::Plan& plan, const plan::Machine& machine,
                   std::span<const data::Task> tasks, store::CheckpointHeader& start)
    : log_(log), metrics_(ranks, directory, start.step, plan.objective, tasks) {
  // A new run has nothing to lose, and its user should hear of a wrong path at once.
  const auto open = [&](const std::function<std::unique_ptr<Observer>()>& make) {
    try {
      observers_.push_back(make());
    } catch (const SettingError& error) {
      if (start.step == 0) throw;
      log.warning("{}; the run goes on without it", error.what());
    }
  };
  // Only the root writes a checkpoint's header, so the others need not learn of the monitor's folder.
  ranks.on_root("the logs to be opened", [&] {
    observers_.push_back(std::make_unique<DeepSpeedLog>(log, job));
    if (job.run.log_format == LogFormat::lockstep) {
      observers_.push_back(std::make_unique<ProgressLog>(log, job, plan, machine.peak()));
    } else {
      observers_.push_back(std::make_unique<MegatronLog>(log, job, plan.mesh.ranks()));
    }
    observers_.push_back(std::make_unique<TaskLog>(log));
    observers_.push_back(std::make_unique<ValidationTable>(directory.path(), start.step));
    observers_.push_back(std::make_unique<TensorFingerprints>(directory.path()));
    if (job.model.experts.count > 0)
      observers_.push_back(std::make_unique<ExpertLog>(log, directory.path(), job, start.step));
    if (job.run.tensorboard_every > 0)
      open([&] { return std::make_unique<MegatronPlots>(job, plan.objective, start); });
    if (!job.run.monitor_tensorboard_dir.empty() || !job.run.monitor_csv_dir.empty())
      open([&] { return std::make_unique<DeepSpeedPlots>(job, start, log); });

    // It says who computed each row of metrics.csv, so an attempt that died before its first save goes from
    // both.
    RowFile attempts(directory.path() / store::kAttemptsFile,
                     "first_step,started,ranks,threads,nodes,kernels,commit\n", start.step);
    attempts.append(fmt::format("{},{:%FT%TZ},{},{},{},{},{}\n", start.step + 1,
                                fmt::gmtime(std::time(nullptr)), ranks.size(), ops::thread_count(),
                                machine.nodes(), machine.kernels_name(), commit()));
    attempts.sync();
  });
}

void Recorder::add(const StepReport& report) {
  write([&] { metrics_.append(report.row); }, [&](Observer& observer) { observer.add(report); });
}

void Recorder::add_first_validation(const MetricsRow& row) {
  write([] {}, [&](Observer& observer) { observer.add_first_validation(row); });
}

void Recorder::sync() {
  write([&] { metrics_.sync(); }, &Observer::sync);
}

void Recorder::write(const std::function<void()>& to_metrics,
                     const std::function<void(Observer&)>& to_observer) {
  try {
    to_metrics();
    metrics_are_late_ = false;
  } catch (const std::system_error& error) {
    if (!std::exchange(metrics_are_late_, true))
      log_.warning("{}; the run goes on, and keeps trying", error.what());
  }
  std::erase_if(observers_, [&](const std::unique_ptr<Observer>& observer) {
    try {
      to_observer(*observer);
      return false;
    } catch (const std::system_error& error) {
      log_.warning("{}; the job goes on without that file", error.what());
      return true;
    }
  });
}

}  // namespace lockstep::logging

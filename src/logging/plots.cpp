#include "logging/plots.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <iterator>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

namespace fs = std::filesystem;

template <class Open>
auto open_or_blame(const char* key, const Open& open) {
  try {
    return open();
  } catch (const std::system_error& error) {
    throw SettingError(
        key, fmt::format("cannot be written ({}); choose a writable directory", error.code().message()));
  }
}

std::vector<DeepSpeedPlots::Series> deepspeed_series(const Job& job) {
  using Report = const StepReport&;
  std::vector<DeepSpeedPlots::Series> series = {{"train_loss", [](Report r) -> double { return r.row.loss; }},
                                                {"lr", [](Report r) { return r.next_lr; }}};
  if (job.train.precision == Precision::fp16)
    series.push_back({"loss_scale", [](Report r) { return r.next_loss_scale; }});
  if (!job.run.log_timers) return series;
  series.insert(
      series.end(),
      {{"elapsed_time_ms_forward", [](Report r) { return r.forward_ms(); }},
       {"elapsed_time_ms_backward", [](Report r) { return r.backward_ms(); }},
       {"elapsed_time_ms_backward_inner", [](Report r) { return r.milliseconds(engine::Phase::backward); }},
       {"elapsed_time_ms_backward_allreduce", [](Report r) { return r.milliseconds(engine::Phase::reduce); }},
       {"elapsed_time_ms_step", [](Report r) { return r.milliseconds(engine::Phase::update); }}});
  return series;
}

fs::path table_of(const fs::path& folder, const DeepSpeedPlots::Series& series) {
  return folder / fmt::format("Train_Samples_{}.csv", series.name);
}

// `directory`, or else its first folder run-2, run-3, ... that has no such table. Creating that is the claim,
// so runs that start together get folders of their own.
fs::path claim_folder(const fs::path& directory, const DeepSpeedPlots::Series& series) {
  for (int number = 1;; ++number) {
    fs::path folder = number == 1 ? directory : directory / fmt::format("run-{}", number);
    fs::create_directories(folder);
    try {
      const File claim(table_of(folder, series), O_WRONLY | O_CREAT | O_EXCL);
      return folder;
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::file_exists) throw;
    }
  }
}

}  // namespace

MegatronPlots::MegatronPlots(const Job& job, const model::Objective& objective,
                             const store::CheckpointHeader& start)
    : objective_(objective),
      every_(job.run.tensorboard_every),
      events_(open_or_blame("run.tensorboard_dir", [&] {
        const fs::path inside = fs::path(job.run.dir) / store::kTensorBoardFolder;
        return store::EventFile(job.run.tensorboard_dir.empty() ? inside : fs::path(job.run.tensorboard_dir),
                                job.run.dir, start.step);
      })) {}

void MegatronPlots::add(const StepReport& report) {
  const MetricsRow& row = report.row;
  const auto plot = [&](std::string_view tag, double value) {
    events_.add(tag, "", row.step, value);
    events_.add(tag, " vs samples", report.samples, value);
    events_.add(tag, " vs tokens", row.tokens, value);
  };
  const auto plot_metrics = [&](const engine::Loss& loss, std::string_view split) {
    for (Index metric = 1; metric < std::ssize(objective_.metrics); ++metric) {
      fmt::memory_buffer tag;
      fmt::format_to(std::back_inserter(tag), "{}/{}", objective_.metrics[metric], split);
      plot({tag.data(), tag.size()}, loss.mean(metric));
    }
  };
  const bool has_perplexity = !objective_.weigh;
  if (row.step > 0 && row.step % every_ == 0) {
    if (objective_.logs_each_step && !row.skipped) plot_metrics(row.training, "training");
    if (std::isfinite(row.loss)) plot("lm-loss-training/lm loss", row.loss);
    plot("learning-rate/learning-rate", report.next_lr);
    plot("loss-scale/loss-scale", report.next_loss_scale);
    if (!report.row.skipped) plot("grad-norm/grad-norm", row.grad_norm);
    plot("batch-size/batch-size", static_cast<double>(report.batch));
    plot("iteration-time/iteration-time", row.seconds);
  }
  if (row.valid_loss) {
    plot("lm-loss-validation/lm loss validation", *row.valid_loss);
    if (has_perplexity) plot("lm-loss-validation/lm loss validation ppl", perplexity(*row.valid_loss));
    plot_metrics(row.validation, "validation");
    for (const DatasetLoss& each : row.datasets) plot("lm-loss-by-dataset/" + each.dataset, each.loss);
  }
  for (const data::TaskScore& score : row.tasks) {
    plot("accuracy/" + score.name + " task", score.accuracy);
    plot("accuracy_norm/" + score.name + " task", score.accuracy_norm);
  }
  if (report.test_loss) {
    plot("lm-loss-validation/lm loss test", *report.test_loss);
    if (has_perplexity) plot("lm-loss-validation/lm loss test ppl", perplexity(*report.test_loss));
  }
  events_.flush();
}

DeepSpeedPlots::DeepSpeedPlots(const Job& job, store::CheckpointHeader& start, const Log& log)
    : series_(deepspeed_series(job)) {
  const RunSettings& run = job.run;
  if (!run.monitor_tensorboard_dir.empty()) {
    open_or_blame("run.monitor_tensorboard_dir",
                  [&] { events_.emplace(run.monitor_tensorboard_dir, run.dir, start.samples); });
  }
  if (run.monitor_csv_dir.empty()) return;
  open_or_blame("run.monitor_csv_dir", [&] {
    store::DirectoryHistory& history = start.history.directory;
    const std::string owner = std::exchange(history.monitor_owner, fs::canonical(run.dir));
    const bool is_a_copy = owner != history.monitor_owner && fs::exists(owner);
    if (history.monitor_csv_dir != run.monitor_csv_dir || is_a_copy) {
      history.monitor_csv_folder = claim_folder(run.monitor_csv_dir, series_.front());
      history.monitor_csv_dir = run.monitor_csv_dir;
    }
    if (history.monitor_csv_folder != run.monitor_csv_dir)
      log.line("note     {} has another run's tables; this run's are in {}", run.monitor_csv_dir,
               history.monitor_csv_folder);
    fs::create_directories(history.monitor_csv_folder);
    for (const Series& each : series_) {
      tables_.emplace_back(table_of(history.monitor_csv_folder, each), fmt::format("step,{}\n", each.name),
                           start.samples);
    }
  });
}

void DeepSpeedPlots::add(const StepReport& report) {
  for (std::size_t number = 0; number < series_.size(); ++number) {
    const double value = series_[number].value(report);
    if (events_) events_->add("Train/Samples/", series_[number].name, report.samples, value);
    if (tables_.empty()) continue;
    fmt::memory_buffer line;
    fmt::format_to(std::back_inserter(line), "{},{}\n", report.samples, value);
    tables_[number].append({line.data(), line.size()});
  }
  if (events_) events_->flush();
}

void DeepSpeedPlots::sync() {
  if (events_) events_->sync();
  for (RowFile& table : tables_) table.sync();
}

}  // namespace lockstep::logging

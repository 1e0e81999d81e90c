#include "train/plots.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <iterator>
#include <system_error>

#include "core/error.hpp"
#include "store/run_files.hpp"

namespace lockstep::train {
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
       {"elapsed_time_ms_backward_inner", [](Report r) { return r.milliseconds(Phase::backward); }},
       {"elapsed_time_ms_backward_allreduce", [](Report r) { return r.milliseconds(Phase::reduce); }},
       {"elapsed_time_ms_step", [](Report r) { return r.milliseconds(Phase::update); }}});
  return series;
}

}  // namespace

MegatronPlots::MegatronPlots(const Job& job, const store::CheckpointHeader& start)
    : every_(job.run.tensorboard_every), events_(open_or_blame("run.tensorboard_dir", [&] {
        const fs::path inside = fs::path(job.run.dir) / store::kTensorBoardFolder;
        return store::EventFile(job.run.tensorboard_dir.empty() ? inside : fs::path(job.run.tensorboard_dir),
                                job.run.dir, start.step);
      })) {}

void MegatronPlots::add(const StepReport& report) {
  const store::MetricsRow& row = report.row;
  const auto plot = [&](std::string_view tag, double value) {
    events_.add(tag, "", row.step, value);
    events_.add(tag, " vs samples", report.samples, value);
    events_.add(tag, " vs tokens", row.tokens, value);
  };
  if (row.step % every_ == 0) {
    plot("lm-loss-training/lm loss", row.loss);
    plot("learning-rate/learning-rate", report.next_lr);
    plot("loss-scale/loss-scale", report.next_loss_scale);
    if (!report.row.skipped) plot("grad-norm/grad-norm", row.grad_norm);
    plot("batch-size/batch-size", static_cast<double>(report.batch));
    plot("iteration-time/iteration-time", row.seconds);
  }
  if (row.valid_loss) {
    plot("lm-loss-validation/lm loss validation", *row.valid_loss);
    plot("lm-loss-validation/lm loss validation ppl", perplexity(*row.valid_loss));
  }
  if (row.valid_accuracy) plot("accuracy/validation", *row.valid_accuracy);
  if (report.test_loss) {
    plot("lm-loss-validation/lm loss test", *report.test_loss);
    plot("lm-loss-validation/lm loss test ppl", perplexity(*report.test_loss));
  }
  events_.flush();
}

DeepSpeedPlots::DeepSpeedPlots(const Job& job, const store::CheckpointHeader& start)
    : series_(deepspeed_series(job)) {
  const RunSettings& run = job.run;
  if (!run.monitor_tensorboard_dir.empty()) {
    open_or_blame("run.monitor_tensorboard_dir",
                  [&] { events_.emplace(run.monitor_tensorboard_dir, run.dir, start.samples); });
  }
  if (run.monitor_csv_dir.empty()) return;
  open_or_blame("run.monitor_csv_dir", [&] {
    fs::create_directories(run.monitor_csv_dir);
    for (const Series& each : series_) {
      tables_.emplace_back(fs::path(run.monitor_csv_dir) / fmt::format("Train_Samples_{}.csv", each.name),
                           fmt::format("step,{}\n", each.name), start.samples);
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
  for (const store::RowFile& table : tables_) table.sync();
}

}  // namespace lockstep::train

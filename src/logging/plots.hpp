#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/log.hpp"
#include "logging/metrics.hpp"
#include "logging/observer.hpp"
#include "plan/job.hpp"
#include "store/checkpoint_header.hpp"
#include "store/event_file.hpp"

// Series for TensorBoard and spreadsheets, under upstream's tags. `start` is where this attempt begins: what
// earlier ones wrote beyond it is removed. A directory that cannot be written is a SettingError.
namespace lockstep::logging {

// Each series three times: against steps, samples and tokens.
class MegatronPlots : public Observer {
 public:
  MegatronPlots(const Job& job, const model::Objective& objective, const store::CheckpointHeader& start);

  void add(const StepReport& report) override;
  void add_first_validation(const MetricsRow& row) override { add({.row = row}); }
  void sync() override { events_.sync(); }

 private:
  const model::Objective& objective_;
  Index every_;
  store::EventFile events_;
};

// Against samples, to run.monitor_tensorboard_dir and run.monitor_csv_dir, whichever are given.
class DeepSpeedPlots : public Observer {
 public:
  // Where run.monitor_csv_dir has another run's tables, this run's go into a folder there, which `start`
  // notes.
  DeepSpeedPlots(const Job& job, store::CheckpointHeader& start, const Log& log);

  void add(const StepReport& report) override;
  void sync() override;

  struct Series {
    std::string_view name;
    double (*value)(const StepReport&);
  };

 private:
  std::vector<Series> series_;
  std::optional<store::EventFile> events_;
  std::vector<RowFile> tables_;  // none, or one for each series
};

}  // namespace lockstep::logging

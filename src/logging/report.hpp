#pragma once

#include <optional>
#include <string_view>

#include "core/log.hpp"
#include "logging/observer.hpp"
#include "logging/summary.hpp"
#include "plan/machine.hpp"
#include "plan/plan.hpp"

// What a person reads in a terminal or a batch log.
namespace lockstep::logging {

// The parts of the opening that `lockstep plan` prints too.
void print_model(const Log& log, const Job& job, const plan::Plan& plan);
void print_phases(const Log& log, const Job& job);
void print_update(const Log& log, const Job& job);
void print_layout(const Log& log, const Job& job, const plan::Plan& plan, Index nodes, Index threads);
void print_idle_ranks(const Log& log, const Job& job, const plan::Plan& plan);

void print_opening(const Log& log, const Job& job, const plan::Plan& plan, const plan::MemoryUse& largest,
                   const plan::Machine& machine, std::string_view data_groups);

// A line for an attempt's first step, every run.log_every steps, and each step with a validation loss. Loss
// and speed are means over the steps since the line before.
class ProgressLog : public Observer {
 public:
  ProgressLog(const Log& log, const Job& job, const plan::Plan& plan, std::optional<double> peak)
      : log_(log), job_(job), plan_(plan), peak_(peak) {}

  void add(const StepReport& report) override;
  void add_first_validation(const MetricsRow& row) override { print_validation(row); }

 private:
  void print_validation(const MetricsRow& row) const;

  const Log& log_;
  const Job& job_;
  const plan::Plan& plan_;
  std::optional<double> peak_;
  bool first_ = true;
  Interval interval_;
  engine::Loss metrics_;  // of the same steps
};

// A line for each task that was scored, in any run.log_format.
class TaskLog : public Observer {
 public:
  explicit TaskLog(const Log& log) : log_(log) {}

  void add(const StepReport& report) override { print(report.row); }
  void add_first_validation(const MetricsRow& row) override { print(row); }

 private:
  void print(const MetricsRow& row) const;

  const Log& log_;
};

void print_closing(const Log& log, const Job& job, const Summary& summary);

}  // namespace lockstep::logging

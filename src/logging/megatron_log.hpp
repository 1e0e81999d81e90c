#pragma once

#include "core/log.hpp"
#include "logging/observer.hpp"
#include "plan/job.hpp"

// The lines of Megatron and DeepSpeed, character for character: people have parsers for them.
namespace lockstep::logging {

// The iteration and validation lines.
class MegatronLog : public Observer {
 public:
  MegatronLog(const Log& log, const Job& job, int ranks) : log_(log), job_(job), ranks_(ranks) {}

  void add(const StepReport& report) override;
  void add_first_validation(const MetricsRow& row) override {
    if (row.valid_loss) print_evaluation(0, "", *row.valid_loss);
  }

 private:
  void print_iteration(const StepReport& report) const;
  void print_evaluation(Index step, std::string_view draw, float loss) const;

  const Log& log_;
  const Job& job_;
  int ranks_;
  Interval interval_;
};

// What run.log_timers and run.deepspeed_log_every ask for.
class DeepSpeedLog : public Observer {
 public:
  DeepSpeedLog(const Log& log, const Job& job) : log_(log), job_(job) {}

  void add(const StepReport& report) override;

 private:
  const Log& log_;
  const Job& job_;
};

}  // namespace lockstep::logging

#pragma once

#include "core/log.hpp"
#include "store/metrics.hpp"
#include "train/machine.hpp"
#include "train/plan.hpp"
#include "train/summary.hpp"

// What a person reads in a terminal or a batch log.
namespace lockstep::train {

void print_opening(const Log& log, const Job& job, const Plan& plan, const Machine& machine,
                   std::string_view data_lines);

// A line for an attempt's first step, every run.log_every steps, and each step with a validation loss. Loss
// and speed are means over the steps since the line before.
class ProgressLog {
 public:
  ProgressLog(const Log& log, const Job& job, double flops_per_token, std::optional<double> peak);

  void add(const store::MetricsRow& row, bool last);

 private:
  const Log& log_;
  const Job& job_;
  double flops_per_token_;
  std::optional<double> peak_;
  bool first_ = true;
  Index steps_ = 0;
  double loss_sum_ = 0;
  double seconds_ = 0;
};

void print_closing(const Log& log, const Summary& summary);

}  // namespace lockstep::train

#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/log.hpp"
#include "logging/observer.hpp"
#include "plan/machine.hpp"
#include "plan/plan.hpp"
#include "store/checkpoint_header.hpp"

namespace lockstep::logging {

// metrics.csv, attempts.csv, and the logs and plots that [run] asks for. Once a run is under way, none of
// them can end it: a plot that cannot be written is given up, and the rows of metrics.csv wait in memory.
class Recorder {
 public:
  // Collective. The attempt begins at `start`, in whose history it notes where the monitor's rows go.
  Recorder(const comm::Communicator& ranks, const store::RunDirectory& directory, const Log& log,
           const Job& job, const plan::Plan& plan, const plan::Machine& machine,
           std::span<const data::Task> tasks, store::CheckpointHeader& start);

  // These are not collective.
  void add(const StepReport& report);
  // It is no step, so metrics.csv has no row for it.
  void add_first_validation(const MetricsRow& row);
  // So that no checkpoint outlives the record of the steps that led to it.
  void sync();

 private:
  void write(const std::function<void()>& to_metrics, const std::function<void(Observer&)>& to_observer);

  const Log& log_;
  Metrics metrics_;
  bool metrics_are_late_ = false;
  std::vector<std::unique_ptr<Observer>> observers_;  // on the root
};

}  // namespace lockstep::logging

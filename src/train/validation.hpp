#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine.hpp"
#include "logging/observer.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// What a run measures between its steps: the losses on held-out data, and the tasks' scores. Calls that take
// a `position` are collective.
class Validation {
 public:
  // The samples of one evaluation, for each dataset. It has none if it is not due.
  struct Selection {
    std::vector<std::vector<Index>> numbers;
    std::vector<std::uint64_t> hashes;  // of their content, in any order
    Index size = 0;
  };
  struct Due {
    Selection periodic, closing, test;
    std::vector<Selection> watched;
    bool scores_tasks = false;
  };

  // The arguments must outlive it.
  Validation(const comm::Communicator& ranks, const Log& log, const Job& job,
             const model::Objective& objective, const Data& data, std::span<const data::Task> tasks,
             engine::Engine& engine)
      : ranks_(ranks),
        log_(log),
        job_(job),
        objective_(objective),
        data_(data),
        tasks_(tasks),
        engine_(engine) {}

  // What will follow the next step. It reads those samples, so that a fault in them shows before the step,
  // and the run is saved where it can go on as if unbroken.
  Due due_after(const store::CheckpointHeader& position) const;
  // After that step.
  void evaluate(const Due& due, store::CheckpointHeader& position, logging::StepReport& report);
  // It moves no counter, so the run's other validations are as without it.
  logging::MetricsRow of_first_weights(const store::CheckpointHeader& position);

  // For the comparison with the best checkpoint; `row` has a valid_loss.
  store::Validated validated(const store::CheckpointHeader& position, const logging::MetricsRow& row) const;
  // An estimate, for what will follow the step after that of `row`.
  double seconds_after(const logging::MetricsRow& row) const;

 private:
  Selection select(const HeldOut& set, const store::CheckpointHeader& position, Index first) const;
  std::vector<Selection> select_watched(const store::CheckpointHeader& position) const;
  std::vector<engine::Loss> losses_of(const HeldOut& set, const Selection& selection);
  std::optional<float> mean_of(const engine::Loss& loss, Index step) const;
  std::optional<float> loss_over(const HeldOut& set, const Selection& selection, Index step);
  void validate(const Selection& selection, std::span<const Selection> watched, logging::MetricsRow& row);
  std::vector<data::TaskScore> score_tasks();

  const comm::Communicator& ranks_;
  const Log& log_;
  const Job& job_;
  const model::Objective& objective_;
  const Data& data_;
  std::span<const data::Task> tasks_;
  engine::Engine& engine_;
  double longest_seconds_ = 0;
  double task_seconds_ = 0;
};

}  // namespace lockstep::train

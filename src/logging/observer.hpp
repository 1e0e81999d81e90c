#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/expert_loads.hpp"
#include "engine/phases.hpp"
#include "logging/metrics.hpp"

namespace lockstep::logging {

// All that logs and plots tell of one step. Counts and the `next_` values are those after it.
struct StepReport {
  MetricsRow row;
  Index batch;          // its samples
  Index samples;        // of the run
  Index skipped_steps;  // of the run
  double next_lr;
  double next_loss_scale;
  engine::PhaseSeconds phases;  // on this rank
  std::span<const engine::LayerLoad> loads;
  std::span<const std::uint16_t> tensor_fingerprints;

  // The evaluations that followed it: by train.eval_every, and the two that close a run.
  std::optional<float> validation_loss, closing_loss, test_loss;
  Index validated_samples = 0;
  Index tested_samples = 0;
  bool is_last = false;  // of this attempt

  // As DeepSpeed's timers have them: waiting for gradients counts as backward, and for weights as forward.
  double milliseconds(engine::Phase phase) const { return 1e3 * phases[static_cast<int>(phase)]; }
  double forward_ms() const {
    return milliseconds(engine::Phase::forward) + milliseconds(engine::Phase::gather);
  }
  double backward_ms() const {
    return milliseconds(engine::Phase::backward) + milliseconds(engine::Phase::reduce);
  }
};

// The steps since a log's last line.
struct Interval {
  Index steps = 0;
  Index skipped = 0;
  Index not_finite = 0;
  double loss_sum = 0;  // of the steps that were not skipped
  double seconds = 0;

  void add(const MetricsRow& row) {
    ++steps;
    skipped += row.skipped ? 1 : 0;
    not_finite += row.skipped && !std::isfinite(row.loss) ? 1 : 0;
    loss_sum += row.skipped ? 0 : row.loss;
    seconds += row.seconds;
  }
};

// Capped as Megatron's is.
inline double perplexity(double loss) { return std::exp(std::min(20.0, loss)); }

// A log or a plot of a run. Only the root has any. They may throw std::system_error, and do not communicate.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void add(const StepReport& report) = 0;
  // Of model.from's weights: a row of step 0, with only what a validation gives.
  virtual void add_first_validation(const MetricsRow& /*row*/) {}
  virtual void sync() {}
};

}  // namespace lockstep::logging

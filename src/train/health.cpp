#include "train/health.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/quantity.hpp"
#include "store/run_files.hpp"

namespace lockstep::train {
namespace {

// The recent loss is a running mean over about this many steps.
constexpr Index kRecentSteps = 16;

// A mean of few steps may be low by chance, so it counts as up to twice as high.
double allowing_for_noise(double mean, Index steps) {
  return mean * (2 - static_cast<double>(std::min(steps, kRecentSteps)) / kRecentSteps);
}

}  // namespace

void add_loss(store::LossRecord& record, double loss) {
  ++record.steps;
  record.skipped_in_a_row = 0;
  record.recent += (loss - record.recent) / static_cast<double>(std::min(record.steps, kRecentSteps));
  if (record.steps == 1 || allowing_for_noise(record.recent, record.steps) <
                               allowing_for_noise(record.lowest, record.lowest_steps)) {
    record.lowest = record.recent;
    record.lowest_steps = record.steps;
  }
}

void forget_level(store::LossRecord& record, Precision precision) {
  if (health_of(record, precision) == Health::sound) record = {};
}

bool is_sound_loss(const store::LossRecord& record, double loss) {
  return loss <= 1.25 * allowing_for_noise(record.lowest, record.lowest_steps) + 0.5;
}

Health health_of(const store::LossRecord& record, Precision precision) {
  const double lowest = allowing_for_noise(record.lowest, record.lowest_steps);
  // In fp16, overflows are how the loss scale finds its level.
  const Index skipped = precision == Precision::fp16 ? 0 : record.skipped_in_a_row;
  if (record.recent > 2 * lowest + 1 || skipped > 1 || record.validation_is_lost) return Health::diverged;
  return is_sound_loss(record, record.recent) && skipped == 0 ? Health::sound : Health::risen;
}

std::string describe_trouble(const store::LossRecord& record) {
  if (record.validation_is_lost) return "the validation loss is not finite";
  if (record.skipped_in_a_row > 0)
    return fmt::format("the loss or the gradient was not finite in the last {}",
                       counted(record.skipped_in_a_row, "step"));
  return fmt::format("the loss has risen from {:.3g} to {:.3g}", record.lowest, record.recent);
}

std::string describe_way_back(const std::string& run_dir, const store::Retention& retention) {
  if (retention.healthy == 0) return "No checkpoint was saved while the run was healthy";
  return fmt::format(
      "The last healthy checkpoint, of step {}, is kept: branch from it with a new run.dir and "
      "--run.resume_from={}",
      retention.healthy, store::checkpoint_path(run_dir, retention.healthy).string());
}

}  // namespace lockstep::train

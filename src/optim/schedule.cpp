#include "optim/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::optim {

double learning_rate(const Settings& settings, Index updates_done) {
  const auto done = static_cast<double>(updates_done);
  const auto warmup = static_cast<double>(settings.warmup_steps);
  if (warmup > 0 && done <= warmup) return settings.lr * done / warmup;
  if (settings.schedule == Decay::constant) return settings.lr;
  if (updates_done > settings.decay_steps) return settings.min_lr;
  if (settings.schedule == Decay::inverse_square_root) {
    return std::max(settings.min_lr, settings.lr * std::sqrt(std::max(warmup, 1.0) / std::max(done, 1.0)));
  }
  const double gone = (done - warmup) / std::max(settings.decay_steps - warmup, 1.0);
  const double left =
      settings.schedule == Decay::linear ? 1 - gone : (1 + std::cos(std::numbers::pi * gone)) / 2;
  return settings.min_lr + (settings.lr - settings.min_lr) * left;
}

}  // namespace lockstep::optim

#include "optim/settings.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::optim {
namespace {

// `gone` is the share of the decay that has passed.
double decayed(const Settings& settings, double gone) {
  const double left =
      settings.schedule == Decay::linear ? 1 - gone : (1 + std::cos(std::numbers::pi * gone)) / 2;
  return settings.min_lr + (settings.lr - settings.min_lr) * left;
}

// The three are all in steps, or all in samples. The warm-up starts from 0.
double megatron_rate(const Settings& settings, double done, double warmup, double end) {
  if (warmup > 0 && done <= warmup) return settings.lr * done / warmup;
  if (settings.schedule == Decay::constant) return settings.lr;
  if (done > end) return settings.min_lr;
  if (settings.schedule == Decay::inverse_square_root) {
    return std::max(settings.min_lr, settings.lr * std::sqrt(std::max(warmup, 1.0) / std::max(done, 1.0)));
  }
  return decayed(settings, end > warmup ? (done - warmup) / (end - warmup) : 0);
}

// WarmupLR, WarmupDecayLR and WarmupCosineLR, whose counter starts at -1.
double deepspeed_rate(const Settings& settings, double updates) {
  const bool cosine = settings.schedule == Decay::cosine;
  if (updates == 0) return cosine ? 0 : settings.warmup_start_lr;
  const double done = updates - 1;
  const double warmup = std::max<Index>(settings.warmup_steps, 2);
  if (done < warmup) {
    const double share =
        settings.warmup == Warmup::deepspeed_log ? std::log(done + 1) / std::log(warmup) : done / warmup;
    return settings.warmup_start_lr + (settings.lr - settings.warmup_start_lr) * share;
  }
  if (settings.schedule == Decay::constant) return settings.lr;
  const double length = std::max(settings.decay_steps - warmup, 1.0);
  return decayed(settings, std::min(1.0, cosine ? (done - warmup + 1) / length
                                                : 1 - (settings.decay_steps - done) / length));
}

double paced(const Settings& settings, Index updates) {
  const auto& [from, as] = settings.pace;
  const auto end = static_cast<double>(settings.decay_steps);
  if (from == 0 || updates >= settings.decay_steps) return static_cast<double>(updates);
  return as + (end - as) * static_cast<double>(updates - from) / (end - static_cast<double>(from));
}

}  // namespace

Pace pace_to(Index decay_steps, const Settings& before, Index updates) {
  const Index warmup = before.warmup_steps;
  const bool has_end = before.schedule == Decay::linear || before.schedule == Decay::cosine;
  if (!has_end || updates <= warmup || updates >= std::min(decay_steps, before.decay_steps)) return {};
  const double gone = (paced(before, updates) - warmup) / static_cast<double>(before.decay_steps - warmup);
  return {updates, warmup + gone * static_cast<double>(decay_steps - warmup)};
}

double learning_rate(const Settings& settings, Progress done) {
  if (settings.warmup != Warmup::megatron) return deepspeed_rate(settings, paced(settings, done.updates));
  if (settings.decay_samples)
    return megatron_rate(settings, done.samples, settings.warmup_samples, *settings.decay_samples);
  return megatron_rate(settings, paced(settings, done.updates), settings.warmup_steps, settings.decay_steps);
}

}  // namespace lockstep::optim

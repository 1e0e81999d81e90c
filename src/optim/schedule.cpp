#include "optim/settings.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/math.hpp"

namespace lockstep::optim {
namespace {

struct Timeline : Marks {
  double now;
};

Timeline timeline_of(const Settings& settings, Progress done) {
  return {marks_of(settings), static_cast<double>(settings.decay_samples ? done.samples : done.updates)};
}

// Of a decay that falls to min_lr at its end.
std::optional<DecayShape> shape_of(const Settings& settings) {
  if (settings.schedule == Decay::wsd) return settings.cooldown_shape;
  if (settings.schedule == Decay::linear) return DecayShape::linear;
  if (settings.schedule == Decay::cosine) return DecayShape::cosine;
  return std::nullopt;
}

// From 1 to 0, as the share `gone` of the decay passes.
double height(const Settings& settings, double gone) {
  const std::optional<DecayShape> shape = shape_of(settings);
  if (shape == DecayShape::linear) return 1 - gone;
  if (shape == DecayShape::one_minus_sqrt) return 1 - std::sqrt(gone);
  return (1 + math::cos_pi(gone)) / 2;
}

double decayed(const Settings& settings, double gone) {
  return settings.min_lr + (settings.lr - settings.min_lr) * height(settings, gone);
}

double share_gone(const Handover& handover, const Timeline& time) {
  if (time.now >= time.end) return 1;
  if (handover.gone >= 0)
    return std::lerp(handover.gone, 1.0, (time.now - handover.at) / (time.end - handover.at));
  return time.now > time.decay ? (time.now - time.decay) / (time.end - time.decay) : 0;
}

// The warm-up starts from 0.
double megatron_rate(const Settings& settings, const Timeline& time) {
  if (time.warmup > 0 && time.now <= time.warmup) return settings.lr * time.now / time.warmup;
  if (settings.schedule == Decay::constant) return settings.lr;
  if (time.now > time.end) return settings.min_lr;
  if (settings.schedule == Decay::inverse_square_root) {
    return std::max(settings.min_lr,
                    settings.lr * std::sqrt(std::max(time.warmup, 1.0) / std::max(time.now, 1.0)));
  }
  if (settings.schedule == Decay::wsd && time.now <= time.decay) return settings.lr;
  return decayed(settings, share_gone({}, time));
}

// WarmupLR, WarmupDecayLR and WarmupCosineLR, whose counter starts at -1.
double deepspeed_rate(const Settings& settings, double updates) {
  const bool cosine = settings.schedule == Decay::cosine;
  if (updates == 0) return cosine ? 0 : settings.warmup_start_lr;
  const double done = updates - 1;
  const double warmup = std::max<Index>(settings.warmup_steps, 2);
  if (done < warmup) {
    const double share = settings.warmup == Warmup::deepspeed_log
                             ? math::log<double>(done + 1) / math::log<double>(warmup)
                             : done / warmup;
    return settings.warmup_start_lr + (settings.lr - settings.warmup_start_lr) * share;
  }
  if (settings.schedule == Decay::constant) return settings.lr;
  const double length = std::max(settings.decay_steps - warmup, 1.0);
  return decayed(settings, std::min(1.0, cosine ? (done - warmup + 1) / length
                                                : 1 - (settings.decay_steps - done) / length));
}

double written_rate(const Settings& settings, const Timeline& time) {
  return settings.warmup == Warmup::megatron ? megatron_rate(settings, time)
                                             : deepspeed_rate(settings, time.now);
}

// All that decides the rates but for lr.
auto course_of(const Settings& settings) {
  const Marks time = marks_of(settings);
  return std::tuple(settings.schedule, shape_of(settings), settings.warmup, settings.warmup_start_lr,
                    settings.min_lr, settings.decay_samples.has_value(), time.warmup, time.decay, time.end);
}

}  // namespace

Marks marks_of(const Settings& settings) {
  const bool in_samples = settings.decay_samples.has_value();
  const double warmup = in_samples ? settings.warmup_samples : static_cast<double>(settings.warmup_steps);
  const Index end = settings.decay_samples.value_or(settings.decay_steps);
  const Index cooldown =
      (in_samples ? settings.cooldown_samples : settings.cooldown_steps).value_or(ceil_div(end, 5));
  return {warmup,
          settings.schedule == Decay::wsd ? std::max(warmup, static_cast<double>(end - cooldown)) : warmup,
          static_cast<double>(end)};
}

double learning_rate(const Settings& settings, Progress done) {
  const Handover& handover = settings.handover;
  const Timeline time = timeline_of(settings, done);
  if (handover.gone >= 0) {
    return std::lerp(settings.min_lr, handover.rate,
                     height(settings, share_gone(handover, time)) / height(settings, handover.gone));
  }
  const double written = written_rate(settings, time);
  if (handover.at < 0) return written;

  // It moves as fast as in the warm-up, and waits for a warm-up that is still below it.
  const double slope = settings.lr / (time.warmup > 0 ? time.warmup : time.end / 20);
  Timeline then = time;
  then.now = handover.at;
  if (handover.rate < written_rate(settings, then))
    return std::min(written, handover.rate + slope * (time.now - handover.at));
  return std::max(written,
                  handover.rate - slope * std::max(time.now - std::max(handover.at, time.warmup), 0.0));
}

Handover hand_over(Settings before, const Settings& now, Progress done, bool is_longer) {
  if (before.lr != now.lr) {  // which is meant to apply at once
    before.handover.rate *= before.lr > 0 ? now.lr / before.lr : 0;
    before.lr = now.lr;
    before.min_lr = now.min_lr;
  }
  if (course_of(before) == course_of(now)) return before.handover;

  const Timeline time = timeline_of(now, done);
  const double rate = learning_rate(before, done);
  const double written = written_rate(now, time);
  if (!now.smooth_changes || rate == written) return {};
  const Timeline earlier = timeline_of(before, done);
  const bool ends_later = time.end - time.now > earlier.end - earlier.now;
  const bool rises = is_longer && ends_later && rate < written && time.now > time.decay;
  if (!shape_of(now) || time.now < time.decay || time.now >= time.end || rises) return {time.now, rate};
  const bool is_same_decay = before.schedule == now.schedule && shape_of(before) == shape_of(now) &&
                             time.now > time.decay && earlier.now < earlier.end;
  return {time.now, rate, is_same_decay ? share_gone(before.handover, earlier) : 0};
}

}  // namespace lockstep::optim

#include "optim/optimizer.hpp"

#include <algorithm>
#include <cmath>

#include "ops/host_update.hpp"

namespace lockstep::optim {
namespace {

float rounded(double value) { return static_cast<float>(value); }

double bias_correction(double beta, Index updates) { return 1 / (1 - std::pow(beta, updates)); }

ops::RunningMean running_mean(double beta) { return {rounded(beta), rounded(1 - beta)}; }

ops::AdamW adamw(const Settings& settings, Progress done) {
  const auto correction = [&](double beta) {
    return settings.correction == Correction::moments ? rounded(bias_correction(beta, done.updates + 1)) : 1;
  };
  return {.first = running_mean(settings.beta1),
          .second = running_mean(settings.beta2),
          .first_correction = correction(settings.beta1),
          .second_correction = correction(settings.beta2),
          .epsilon = rounded(settings.epsilon)};
}

// A rule with the coefficients of the next update.
struct Definition {
  ops::UpdateRule rule;
  std::span<const std::string_view> moment_names;
};

Definition define(const Settings& settings, Progress done) {
  using Names = std::string_view[];
  static constexpr Names kMeans = {"first_moment", "second_moment"};
  static constexpr Names kMean = {"first_moment"};
  static constexpr Names kVelocity = {"velocity"};
  static constexpr Names kSquares = {"sum_of_squares"};
  const float momentum = rounded(settings.momentum);
  switch (settings.type) {
    case Rule::adam: return {ops::Adam{adamw(settings, done)}, kMeans};
    case Rule::sgd:
      if (momentum == 0) return {ops::Sgd{}, {}};
      if (settings.nesterov) return {ops::MomentumSgd{momentum, 1, momentum}, kVelocity};
      return {ops::MomentumSgd{momentum, 0, 1}, kVelocity};
    case Rule::adagrad: return {ops::Adagrad{rounded(settings.epsilon)}, kSquares};
    case Rule::lion: return {ops::Lion{running_mean(settings.beta1), running_mean(settings.beta2)}, kMean};
    case Rule::adamw:
    case Rule::lamb:
    case Rule::one_bit_adam: break;
  }
  return {adamw(settings, done), kMeans};
}

double corrected_learning_rate(const Settings& settings, Progress done) {
  const double lr = learning_rate(settings, done);
  if (settings.correction != Correction::lr) return lr;
  return lr * bias_correction(settings.beta1, done.updates + 1) /
         std::sqrt(bias_correction(settings.beta2, done.updates + 1));
}

// LAMB's factor on a tensor's learning rate (You et al., 2020). It lets a tensor of zeros move too.
double trust_ratio(SquaredNorms squares, TrustBounds bounds) {
  if (squares.weights == 0 || squares.direction == 0) return 1;
  const double ratio = std::max(std::sqrt(squares.weights / squares.direction), bounds.least);
  return std::min(ratio, bounds.most.value_or(ratio));
}

ops::OneBitAdam one_bit_adam(const Settings& settings, Progress done, double gradient_scale) {
  return {.gradient_scale = rounded(gradient_scale),
          .lr = rounded(learning_rate(settings, done)),
          .beta1 = rounded(settings.beta1),
          .one_minus_beta1 = rounded(1 - settings.beta1),
          .second_correction = rounded(bias_correction(settings.beta2, settings.freeze_step.value_or(1))),
          .epsilon = rounded(settings.epsilon),
          .weight_decay = rounded(settings.weight_decay)};
}

void follow_signs(ops::OneBitAdam rule, const ops::Kernels& kernels, const Slice& slice) {
  if (!slice.decays) rule.weight_decay = 0;
  ops::follow_signs(rule, slice.signs, slice.weights, slice.moment(0), slice.moment(1));
  if (!slice.rounded.empty()) kernels.convert(row_of(slice.weights), slice.rounded);
}

}  // namespace

std::span<const std::string_view> moment_names(const Settings& settings) {
  return define(settings, {}).moment_names;
}

Footprint footprint(const Settings& settings) {
  return {.moments = std::ssize(moment_names(settings)),
          .compresses = settings.freeze_step.has_value(),
          .measures = settings.type == Rule::lamb};
}

bool compresses(const Settings& settings, Progress done) {
  return settings.freeze_step && done.updates >= *settings.freeze_step;
}

Update::Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm, int ranks)
    : rule_(define(settings, done).rule) {
  const double clipping = settings.clip > 0 ? std::min(1.0, settings.clip / (gradient_norm + 1e-6)) : 1.0;
  rates_ = {.gradient_scale = rounded(sum_to_mean * clipping),
            .lr = rounded(corrected_learning_rate(settings, done)),
            .weight_decay = rounded(settings.weight_decay)};
  if (footprint(settings).measures) trust_ = settings.trust;
  if (compresses(settings, done)) compressed_ = one_bit_adam(settings, done, ranks * sum_to_mean * clipping);
}

ops::Update Update::operands(const Slice& slice) const {
  ops::Update update{rule_, rates_, slice.gradient_sum, slice.weights, slice.moments, slice.rounded};
  if (!slice.decays) update.rates.weight_decay = 0;
  return update;
}

void Update::measure(const ops::Kernels& kernels, const Slice& slice,
                     const ops::UpdateSquares& squares) const {
  slice.is_on_host ? ops::measure_update_on_host(operands(slice), squares)
                   : kernels.measure_update(operands(slice), squares);
}

void Update::propose(const Slice& slice, Vector<float> error) const {
  if (!compressed_) return;
  ops::propose_signs(*compressed_, slice.gradient_sum, slice.moment(0), slice.moment(1), error, slice.signs);
}

void Update::apply(const ops::Kernels& kernels, const Slice& slice) const {
  if (compressed_) return follow_signs(*compressed_, kernels, slice);
  ops::Update update = operands(slice);
  if (trust_) update.rates.lr = rounded(update.rates.lr * trust_ratio(slice.norms, *trust_));
  slice.is_on_host ? ops::update_on_host(update) : kernels.update(update);
}

}  // namespace lockstep::optim

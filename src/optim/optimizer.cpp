#include "optim/optimizer.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep::optim {
namespace {

float rounded(double value) { return static_cast<float>(value); }

float bias_correction(double beta, Index updates) { return rounded(1 / (1 - std::pow(beta, updates))); }

ops::AdamW adamw(const Settings& settings, Progress done, double gradient_scale) {
  return {.gradient_scale = rounded(gradient_scale),
          .lr = rounded(learning_rate(settings, done)),
          .beta1 = rounded(settings.beta1),
          .one_minus_beta1 = rounded(1 - settings.beta1),
          .first_correction = bias_correction(settings.beta1, done.updates + 1),
          .beta2 = rounded(settings.beta2),
          .one_minus_beta2 = rounded(1 - settings.beta2),
          .second_correction = bias_correction(settings.beta2, done.updates + 1),
          .epsilon = rounded(settings.epsilon),
          .weight_decay = rounded(settings.weight_decay)};
}

void apply_rule(const ops::AdamW& rule, const ops::Kernels& kernels, const Slice& slice) {
  kernels.adamw(rule, slice.gradient_sum, slice.weights, slice.moment(0), slice.moment(1), slice.rounded);
}

ops::OneBitAdam one_bit_adam(const Settings& settings, Progress done, double gradient_scale) {
  return {.gradient_scale = rounded(gradient_scale),
          .lr = rounded(learning_rate(settings, done)),
          .beta1 = rounded(settings.beta1),
          .one_minus_beta1 = rounded(1 - settings.beta1),
          .second_correction = bias_correction(settings.beta2, settings.freeze_step.value_or(1)),
          .epsilon = rounded(settings.epsilon),
          .weight_decay = rounded(settings.weight_decay)};
}

void apply_rule(const ops::OneBitAdam& rule, const ops::Kernels& kernels, const Slice& slice) {
  ops::follow_signs(rule, slice.signs, slice.weights, slice.moment(0), slice.moment(1));
  if (!slice.rounded.empty()) kernels.convert(row_of(slice.weights), slice.rounded);
}

}  // namespace

std::span<const std::string_view> moment_names(const Settings& /*settings*/) {
  static constexpr std::array<std::string_view, 2> kAdam = {"first_moment", "second_moment"};
  return kAdam;
}

Footprint footprint(const Settings& settings) {
  return {.moments = std::ssize(moment_names(settings)), .compresses = settings.freeze_step.has_value()};
}

bool compresses(const Settings& settings, Progress done) {
  return settings.freeze_step && done.updates >= *settings.freeze_step;
}

Update::Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm, int ranks) {
  const double clipping = settings.clip > 0 ? std::min(1.0, settings.clip / (gradient_norm + 1e-6)) : 1.0;
  if (compresses(settings, done)) {
    rule_ = one_bit_adam(settings, done, ranks * sum_to_mean * clipping);
  } else {
    rule_ = adamw(settings, done, sum_to_mean * clipping);
  }
}

void Update::propose(const Slice& slice, Vector<float> error) const {
  ops::propose_signs(std::get<ops::OneBitAdam>(rule_), slice.gradient_sum, slice.moment(0), slice.moment(1),
                     error, slice.signs);
}

void Update::apply(const ops::Kernels& kernels, const Slice& slice) const {
  std::visit(
      [&](auto rule) {
        if (!slice.decays) rule.weight_decay = 0;
        apply_rule(rule, kernels, slice);
      },
      rule_);
}

}  // namespace lockstep::optim

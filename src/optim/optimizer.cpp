#include "optim/optimizer.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep::optim {

std::span<const std::string_view> moment_names(const Settings& /*settings*/) {
  static constexpr std::array<std::string_view, 2> kAdam = {"first_moment", "second_moment"};
  return kAdam;
}

Update::Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm) {
  const double clipping = settings.clip > 0 ? std::min(1.0, settings.clip / (gradient_norm + 1e-6)) : 1.0;
  const auto correction = [&](double beta) { return 1 / (1 - std::pow(beta, done.updates + 1)); };
  const auto rounded = [](double value) { return static_cast<float>(value); };
  rule_ = {.gradient_scale = rounded(sum_to_mean * clipping),
           .lr = rounded(learning_rate(settings, done)),
           .beta1 = rounded(settings.beta1),
           .one_minus_beta1 = rounded(1 - settings.beta1),
           .first_correction = rounded(correction(settings.beta1)),
           .beta2 = rounded(settings.beta2),
           .one_minus_beta2 = rounded(1 - settings.beta2),
           .second_correction = rounded(correction(settings.beta2)),
           .epsilon = rounded(settings.epsilon),
           .weight_decay = rounded(settings.weight_decay)};
}

void Update::apply(const ops::Kernels& kernels, const Slice& slice) const {
  ops::AdamW rule = rule_;
  if (!slice.decays) rule.weight_decay = 0;
  const Index count = slice.weights.size;
  kernels.adamw(rule, slice.gradient_sum, slice.weights, {slice.moments.row(0), count},
                {slice.moments.row(1), count}, slice.rounded);
}

}  // namespace lockstep::optim

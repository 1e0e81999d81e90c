#include "model/layers/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::model {
namespace {

// Rounded to fp32 at the steps where transformers rounds: a position of 100,000 turns a frequency's last bit
// into a hundredth of a radian, and published weights were trained with those angles.
float plain_frequency(const Settings& settings, Index pair) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(settings.rotary_width());
  return 1 / static_cast<float>(std::pow(settings.rotary_theta, double{exponent}));
}

// Llama 3 slows the pairs that turn fewer than `low` times in the original context, keeps those that turn
// more than `high` times, and blends between.
float scaled_frequency(const Settings& settings, double frequency) {
  const double turns = settings.rotary_original_positions * frequency / (2 * std::numbers::pi);
  const double low = settings.rotary_low_frequency;
  const double kept = std::clamp((turns - low) / (settings.rotary_high_frequency - low), 0.0, 1.0);
  return static_cast<float>(frequency * (kept + (1 - kept) / settings.rotary_factor));
}

}  // namespace

Rotary::Rotary(const Settings& settings)
    : rotation_{.head_size = settings.head_size,
                .pairs = settings.positions == Positions::rotary ? settings.rotary_width() / 2 : 0} {
  for (Index pair = 0; pair < rotation_.pairs; ++pair)
    rotation_.frequencies[pair] = scaled_frequency(settings, plain_frequency(settings, pair));
}

void Rotary::turn(const Pass& pass, Tensor x, bool backwards) const {
  if (rotation_.pairs > 0) pass.kernels.rotate(rotation_, pass.batch[Field::positions], backwards, x);
}

}  // namespace lockstep::model

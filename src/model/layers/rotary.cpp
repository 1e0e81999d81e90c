#include "model/layers/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/math.hpp"

namespace lockstep::model {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Rounded to fp32 at the steps where transformers rounds: a position of 100,000 turns a frequency's last bit
// into a hundredth of a radian, and published weights were trained with those angles.
float plain_frequency(const Settings& settings, Index pair, double divisor = 1) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(settings.rotary_width());
  return 1 / (static_cast<float>(divisor) *
              static_cast<float>(math::pow(settings.rotary_theta, double{exponent})));
}

// Llama 3 slows the pairs that turn fewer than `low` times in the original context, keeps those that turn
// more than `high` times, and blends between by the number of turns.
double kept_by_llama3(const Settings& settings, double frequency) {
  const double turns = settings.rotary_original_positions * frequency / kTurn;
  const double low = settings.rotary_low_frequency;
  return std::clamp((turns - low) / (settings.rotary_high_frequency - low), 0.0, 1.0);
}

// YaRN (Peng et al., 2023) does the same, but blends by the pair's number.
double kept_by_yarn(const Settings& settings, Index pair) {
  const auto width = static_cast<double>(settings.rotary_width());
  const auto pair_that_turns = [&](double times) {
    return width * math::log(settings.rotary_original_positions / (times * kTurn)) /
           (2 * math::log(settings.rotary_theta));
  };
  const double fast = pair_that_turns(settings.yarn_beta_fast);
  const double slow = pair_that_turns(settings.yarn_beta_slow);
  const double first = std::max(settings.yarn_truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(settings.yarn_truncate ? std::ceil(slow) : slow, width - 1);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

// In a sequence that is no longer than the original context.
float scaled_frequency(const Settings& settings, Index pair) {
  const float plain = plain_frequency(settings, pair);
  const auto blend = [&](double kept) {
    return static_cast<float>(plain * (kept + (1 - kept) / settings.rotary_factor));
  };
  if (!settings.is_rotary_scaled()) return plain;
  switch (settings.rotary_scaling) {
    case RotaryScaling::llama3: return blend(kept_by_llama3(settings, plain));
    case RotaryScaling::linear: return blend(0);
    case RotaryScaling::yarn: return blend(kept_by_yarn(settings, pair));
    case RotaryScaling::longrope: return plain_frequency(settings, pair, settings.longrope_short[pair]);
    case RotaryScaling::dynamic: break;
  }
  return plain;
}

}  // namespace

std::vector<double> rotary_divisors(const Settings& settings) {
  std::vector<double> divisors(settings.rotary_width() / 2);
  for (Index pair = 0; pair < std::ssize(divisors); ++pair)
    divisors[pair] = double{plain_frequency(settings, pair)} / scaled_frequency(settings, pair);
  return divisors;
}

Rotary::Rotary(const Settings& settings)
    : rotation_{.head_size = settings.head_size,
                .pairs = settings.positions == Positions::rotary ? settings.rotary_width() / 2 : 0,
                .magnitude = static_cast<float>(settings.rotary_multiplier),
                .longest_short = settings.rotates_by_length() ? settings.rotary_original_positions : 0} {
  if (settings.rotary_scaling == RotaryScaling::dynamic)
    rotation_.growth = static_cast<float>(settings.rotary_factor);
  for (Index pair = 0; pair < rotation_.pairs; ++pair) {
    rotation_.frequencies[pair] = scaled_frequency(settings, pair);
    rotation_.long_frequencies[pair] =
        plain_frequency(settings, pair, settings.longrope_long.empty() ? 1 : settings.longrope_long[pair]);
  }
}

void Rotary::turn(const Pass& pass, Tensor x, bool backwards) const {
  if (rotation_.pairs == 0) return;
  pass.kernels.rotate(rotation_, {pass.batch[Field::positions], pass.batch[Field::lengths]}, backwards, x);
}

}  // namespace lockstep::model

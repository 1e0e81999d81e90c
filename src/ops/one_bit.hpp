#pragma once

#include <cmath>
#include <cstdint>

#include "core/view.hpp"

// The kernels of 1-bit Adam (Tang et al., 2021) after its warm-up. Only the portable back end defines them.
//
// What they compress is the direction, first moment / (sqrt(second moment) + epsilon). The second moment is
// frozen, so the ranks' directions average as their first moments do; but all elements of a direction have
// about one size, and one with a tiny variance is not handed its neighbours' magnitude.
namespace lockstep::ops {

// Consecutive elements of one tensor as they travel: 1.25 bits each.
struct SignPacket {
  static constexpr Index kElements = 128;
  static constexpr Index kWords = kElements / 32;

  // Element i is bit i / kWords of word i % kWords, so that neighbours take the same shift.
  std::uint32_t negative[kWords];
  float magnitude;  // their mean one, which leaves the least error
};

constexpr Index packets_for(Index elements) { return ceil_div(elements, SignPacket::kElements); }

// A direction plus its error is cut off here, near the largest step of Adam with its usual betas. Else the
// first gradient of an element that had none in the warm-up would be divided by epsilon alone.
constexpr float kLargestDirection = 3;

// One update's coefficients.
struct OneBitAdam {
  float gradient_scale;  // such that the mean of the ranks' gradients is the step's
  float lr;
  float beta1, one_minus_beta1;
  float second_correction;  // as it was in the warm-up's last update
  float epsilon;
  float weight_decay;

  LOCKSTEP_KERNEL_FUNCTION float denominator(float second) const {
    return std::sqrt(second * second_correction) + epsilon;
  }
};

// Each rank, for a whole tensor: the direction by its own gradient, which is empty if it has none. `error` is
// what the signs have left out so far, and is added before and updated after.
void propose_signs(const OneBitAdam& coefficients, Vector<const float> gradient_sum,
                   Vector<const float> first_moment, Vector<const float> second_moment, Vector<float> error,
                   Vector<SignPacket> signs);

// One rank, for its part: the mean of all proposals [ranks, packets], with an error of its own.
void average_signs(Matrix<const SignPacket> proposals, Vector<float> error, Vector<SignPacket> signs);

// Each rank: takes that mean as the step and as the first moment.
void follow_signs(const OneBitAdam& coefficients, Vector<const SignPacket> signs, Vector<float> weights,
                  Vector<float> first_moment, Vector<const float> second_moment);

}  // namespace lockstep::ops

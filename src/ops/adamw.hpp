#pragma once

#include <cmath>

#include "core/index.hpp"

namespace lockstep::ops {

// One update's coefficients. Every back end calls apply(), whose operations all round as IEEE 754 says, so
// the update has the same bits wherever it runs.
struct AdamW {
  float gradient_scale;  // takes the mean, undoes the loss scale and clips
  float lr;
  float beta1, one_minus_beta1, first_correction;  // the correction is 1 / (1 - beta^t)
  float beta2, one_minus_beta2, second_correction;
  float epsilon;
  float weight_decay;

  LOCKSTEP_KERNEL_FUNCTION void apply(float gradient_sum, float& weight, float& first, float& second) const {
    const float gradient = gradient_sum * gradient_scale;
    const float m = beta1 * first + one_minus_beta1 * gradient;
    const float v = beta2 * second + one_minus_beta2 * gradient * gradient;
    const float direction = m * first_correction / (std::sqrt(v * second_correction) + epsilon);
    weight -= lr * (direction + weight_decay * weight);
    first = m;
    second = v;
  }
};

}  // namespace lockstep::ops

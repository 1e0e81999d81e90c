#pragma once

#include "core/view.hpp"
#include "ops/update_rules.hpp"

namespace lockstep::ops {

// The coefficients that all rules have.
struct UpdateRates {
  float gradient_scale;  // takes the mean, undoes the loss scale and clips
  float lr;
  float weight_decay;

  template <class Rule>
  LOCKSTEP_KERNEL_FUNCTION float direction(const Rule& rule, float gradient_sum, float weight,
                                           float* moments) const {
    return rule.direction(gradient_sum * gradient_scale, weight_decay * weight, moments);
  }
};

// weights -= lr * the rule's direction, for n consecutive elements.
struct Update {
  UpdateRule rule;
  UpdateRates rates;
  Vector<const float> gradient_sum;
  Vector<float> weights;
  Matrix<float> moments;  // [the rule's kMoments, n]
  Tensor rounded;         // [1, n]: gets the new weights in 16 bits; optional
};

// Sums of squares, one for each kBlock elements of an update. On every back end, a block is padded with zeros
// and its second half is added to its first until one number is left.
struct UpdateSquares {
  Vector<float> weights;
  Vector<float> directions;
};

}  // namespace lockstep::ops

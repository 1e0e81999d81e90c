#pragma once

#include <cmath>

#include "core/index.hpp"

namespace lockstep::ops {

// The function between an MLP's products: f(z), or for the gated ones f(gate) * z, with SiLU or a GELU as f.
enum class Activation { gelu_tanh, gelu, squared_relu, swiglu, geglu_tanh, geglu, swiglu_clamped };

// The last is gpt-oss's: g sigmoid(kSwigluSlope g) (z + 1), with g at most kSwigluLimit and z within +-that.
constexpr float kSwigluSlope = 1.702F;
constexpr float kSwigluLimit = 7;

constexpr bool is_gated(Activation activation) { return activation >= Activation::swiglu; }

// GELU's tanh form is z / 2 * (1 + tanh(kGeluScale * z * (1 + kGeluCubic * z^2))).
constexpr float kGeluScale = 0.79788456F;
constexpr float kGeluCubic = 0.044715F;

constexpr float kRootHalf = 0.70710678F;
constexpr float kNormalDensityAtZero = 0.39894228F;

struct Activated {
  float value;
  float slope;
};

LOCKSTEP_KERNEL_FUNCTION Activated activate(Activation activation, float z) {
  if (activation == Activation::gelu_tanh || activation == Activation::geglu_tanh) {
    const float tanh = std::tanh(kGeluScale * z * (1 + kGeluCubic * z * z));
    const float inner_slope = kGeluScale * (1 + 3 * kGeluCubic * z * z);
    return {0.5F * z * (1 + tanh), 0.5F * (1 + tanh + z * (1 - tanh * tanh) * inner_slope)};
  }
  if (activation == Activation::gelu || activation == Activation::geglu) {
    const float share = 0.5F * std::erfc(-kRootHalf * z);
    return {z * share, share + z * kNormalDensityAtZero * std::exp(-0.5F * z * z)};
  }
  if (activation == Activation::squared_relu) {
    const float positive = z < 0 ? 0 : z;
    return {positive * positive, 2 * positive};
  }
  if (activation == Activation::swiglu_clamped) {
    const float g = z > kSwigluLimit ? kSwigluLimit : z;
    const float share = 1 / (1 + std::exp(-kSwigluSlope * g));
    return {g * share, z > kSwigluLimit ? 0 : share + kSwigluSlope * g * share * (1 - share)};
  }
  const float share = 1 / (1 + std::exp(-z));
  return {z * share, share + z * share * (1 - share)};
}

// What a gated activation's f(gate) multiplies.
LOCKSTEP_KERNEL_FUNCTION Activated gated_factor(Activation activation, float z) {
  if (activation != Activation::swiglu_clamped) return {z, 1};
  return std::fabs(z) > kSwigluLimit ? Activated{(z < 0 ? -kSwigluLimit : kSwigluLimit) + 1, 0}
                                     : Activated{z + 1, 1};
}

// The function of a gate on the output of attention or of the delta rule.
enum class Gating { sigmoid, silu };

LOCKSTEP_KERNEL_FUNCTION Activated activate(Gating gating, float z) {
  if (gating == Gating::silu) return activate(Activation::swiglu, z);
  const float share = 1 / (1 + std::exp(-z));
  return {share, share * (1 - share)};
}

// A soft cap keeps x within +-cap. One of 0 is none.
LOCKSTEP_KERNEL_FUNCTION float capped(float x, float cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }
// Its derivative, from its result.
LOCKSTEP_KERNEL_FUNCTION float slope_of_cap(float y, float cap) {
  return cap > 0 ? 1 - (y / cap) * (y / cap) : 1;
}

}  // namespace lockstep::ops

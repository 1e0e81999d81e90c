#pragma once

#include "host/simd/vectors.hpp"
#include "ops/operands.hpp"

// The elementwise functions, on vectors.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// What is smaller than 2 to this counts as zero, so that its products are no denormals.
constexpr float kLeastExponent = -64;

// 2^x for x < 128, to 2e-7 or to 2^kLeastExponent; exactly 0 from there down. A NaN stays one.
HWY_INLINE Floats exp2(Floats x) {
  x = at_least(kLeastExponent, x);
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits beside the exponent's bias.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats shifted = x + shifter;
  const Floats fraction = x - (shifted - shifter);
  // The minimax polynomial on [-1/2, 1/2] that is exact at 0.
  Floats power = hn::MulAdd(splat(0.00132647273F), fraction, splat(0.00967151299F));
  power = hn::MulAdd(power, fraction, splat(0.0555073358F));
  power = hn::MulAdd(power, fraction, splat(0.240222424F));
  power = hn::MulAdd(power, fraction, splat(0.693147004F));
  power = hn::MulAdd(power, fraction, splat(1));
  return hn::MulSub(power, hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted))),
                    splat(0x1p-64F));
}

// To 3e-7 of its value: near 0 by its series, where the exponential's form would cancel.
HWY_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = hn::MulAdd(splat(-1382.0F / 155925), square, splat(62.0F / 2835));
  series = hn::MulAdd(series, square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  const Floats small = exp2(hn::Abs(x) * splat(-2 * ops::kLog2E));
  const Floats far = (splat(1) - small) / (splat(1) + small);
  return hn::IfThenElse(square < splat(0.16F), hn::MulAdd(x * square, series, x),
                        hn::IfThenElse(x < zeros(), zeros() - far, far));
}

// ops::Dropout::factor. The lanes may run along a row or across rows.
class DropoutFactors {
 public:
  HWY_INLINE explicit DropoutFactors(const ops::Dropout& dropout)
      : threshold_(hn::Set(kIntegers, dropout.threshold())), kept_scale_(splat(dropout.kept_scale())) {}

  HWY_INLINE Floats across_rows(Words low_keys, Words high_keys, Index column) const {
    return from_counters(low_keys + hn::Set(kWords, step_of(column)), high_keys);
  }
  HWY_INLINE Floats along_row(ops::Dropout::RowKey key, Index first_column) const {
    const Words steps = hn::Iota(kWords, 0) * hn::Set(kWords, ops::Dropout::kColumnStep);
    return from_counters(steps + hn::Set(kWords, key.low + step_of(first_column)), hn::Set(kWords, key.high));
  }

 private:
  HWY_INLINE static std::uint32_t step_of(Index column) {
    return static_cast<std::uint32_t>(column) * ops::Dropout::kColumnStep;
  }
  HWY_INLINE Floats from_counters(Words hash, Words high_keys) const {
    hash = hn::Xor(hash, hn::ShiftRight<16>(hash)) * hn::Set(kWords, ops::Dropout::kFirstFactor) + high_keys;
    hash = hn::Xor(hash, hn::ShiftRight<15>(hash)) * hn::Set(kWords, ops::Dropout::kSecondFactor);
    return hn::IfThenZeroElse(hn::RebindMask(kFloats, hn::BitCast(kIntegers, hash) < threshold_),
                              kept_scale_);
  }

  hn::Vec<decltype(kIntegers)> threshold_;
  Floats kept_scale_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

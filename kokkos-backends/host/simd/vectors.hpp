#pragma once

#include <hwy/highway.h>

#include <cstdint>

#include "core/index.hpp"

// For a loop over an array of vectors that must stay in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::int32_t> kIntegers;
constexpr hn::ScalableTag<std::uint32_t> kWords;
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Mask = hn::Mask<decltype(kFloats)>;

constexpr Index kLanes = hn::MaxLanes(kFloats);
constexpr Index kLineFloats = 16;  // in a cache line

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats zeros() { return hn::Zero(kFloats); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

HWY_INLINE void prefetch_to_l1(const float* address) { __builtin_prefetch(address, 0, 3); }
HWY_INLINE void prefetch_to_l2(const float* address) { __builtin_prefetch(address, 0, 2); }

// The vector at one column of any row, and the short one that ends a row. A loop's body is written once for
// both, so a tail has the arithmetic of the rest.
struct Whole {
  Index column;

  HWY_INLINE Floats load(const float* row) const { return hn::LoadU(kFloats, row + column); }
  HWY_INLINE void store(Floats values, float* row) const { hn::StoreU(values, kFloats, row + column); }
  HWY_INLINE static Floats valid_or(Floats values, Floats /*other*/) { return values; }
};

struct Tail {
  Index column;
  Mask valid;

  // Lanes beyond the row are zero.
  HWY_INLINE Floats load(const float* row) const { return hn::MaskedLoad(valid, kFloats, row + column); }
  HWY_INLINE void store(Floats values, float* row) const {
    hn::BlendedStore(values, valid, kFloats, row + column);
  }
  HWY_INLINE Floats valid_or(Floats values, Floats other) const {
    return hn::IfThenElse(valid, values, other);
  }
};

template <class Body>
HWY_INLINE void for_each_vector(Index columns, const Body& body) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) body(Whole{column});
  if (column < columns) body(Tail{column, hn::FirstN(kFloats, columns - column)});
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

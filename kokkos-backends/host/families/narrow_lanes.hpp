#pragma once

#include "host/families/compiler_vectors.hpp"

// Numbers of fewer than 32 bits, for a target that has no instructions of its own for them.

// NOLINTBEGIN(readability-identifier-naming): Highway's names
HWY_BEFORE_NAMESPACE();
namespace hwy::HWY_NAMESPACE {

HWY_INLINE U32 LoadU(ScalableTag<std::uint16_t> /*tag*/, const std::uint16_t* from) {
  using Stored [[gnu::vector_size(kLanes * sizeof(*from))]] = std::uint16_t;
  Stored v;
  std::memcpy(&v, __builtin_assume_aligned(from, sizeof(*from)), sizeof(v));
  return __builtin_convertvector(v, U32);
}
template <class Lane>
requires(sizeof(Lane) < 4) HWY_INLINE void StoreU(U32 v, ScalableTag<Lane> /*tag*/, Lane* to) {
  using Stored [[gnu::vector_size(kLanes * sizeof(Lane))]] = Lane;
  const auto narrow = __builtin_convertvector(v, Stored);
  std::memcpy(__builtin_assume_aligned(to, sizeof(Lane)), &narrow, sizeof(narrow));
}

// The conversions of fp16 follow core/float16.hpp.
constexpr std::uint32_t kBiasDifference = (127U - 15) << 23;

HWY_INLINE F32 PromoteTo(ScalableTag<float> floats, U32 bits) {
  constexpr ScalableTag<std::uint32_t> kWords;
  const U32 magnitude = bits & 0x7fff;
  U32 wide = (magnitude << 13) + kBiasDifference;
  wide = magnitude >= 0x7c00 ? wide | 0x7f800000 : wide;
  wide = magnitude < 0x400 ? BitCast(kWords, __builtin_convertvector(magnitude, F32) * 0x1p-24F) : wide;
  return BitCast(floats, (bits & 0x8000) << 16 | wide);
}

HWY_INLINE U32 DemoteTo(ScalableTag<float16_t> /*tag*/, F32 v) {
  constexpr ScalableTag<std::uint32_t> kWords;
  const U32 bits = BitCast(kWords, v);
  const U32 magnitude = bits & 0x7fffffff;
  U32 narrow = (magnitude - kBiasDifference + 0xfff + (magnitude >> 13 & 1)) >> 13;
  narrow = magnitude < 0x38800000 ? BitCast(kWords, Abs(v) + 0.5F) - 0x3f000000 : narrow;
  narrow = magnitude >= 0x47800000 ? Set(kWords, 0x7c00) : narrow;
  narrow = IsNaN(v) ? 0x7e00 | (magnitude >> 13 & 0x3ff) : narrow;
  return (bits >> 16 & 0x8000) | narrow;
}

}  // namespace hwy::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(readability-identifier-naming)

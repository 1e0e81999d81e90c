#pragma once

#include <hwy/base.h>
#include <hwy/detect_targets.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

// The part of Highway's interface that simd/ uses, for RISC-V's vector extension.
//
// Highway's own RISC-V vectors have no size at compile time, so they cannot be members or stand in arrays, as
// a tile's sums do. These are clang's vectors of 8 lanes. It gives each a pair of registers and sets the
// length, so one program has the same bits whatever the processor's registers hold. An op that a new kernel
// needs is added here.

#undef HWY_TARGET
#define HWY_TARGET HWY_RVV
#define HWY_NAMESPACE N_RVV
#define HWY_ALIGN alignas(32)
#define HWY_ATTR __attribute__((target("arch=+v")))
#define HWY_BEFORE_NAMESPACE()                                                                              \
  _Pragma("clang attribute push(__attribute__((target(\"arch=+v\"))), apply_to = function)") static_assert( \
      true)
#define HWY_AFTER_NAMESPACE() _Pragma("clang attribute pop") static_assert(true)

// NOLINTBEGIN(readability-identifier-naming): Highway's names
HWY_BEFORE_NAMESPACE();
namespace hwy::HWY_NAMESPACE {

constexpr std::size_t kLanes = 8;

template <class Lane>
struct ScalableTag {
  using Vector [[gnu::vector_size(kLanes * sizeof(Lane))]] = Lane;
};
template <>
struct ScalableTag<float16_t> : ScalableTag<std::uint16_t> {};
template <class Lane, class Tag>
using Rebind = ScalableTag<Lane>;
template <class Tag>
using Vec = typename Tag::Vector;
template <class Tag>
using Mask = Vec<ScalableTag<std::int32_t>>;

using F32 = Vec<ScalableTag<float>>;
using U32 = Vec<ScalableTag<std::uint32_t>>;
using U16 = Vec<ScalableTag<std::uint16_t>>;
using Truths = Mask<void>;

constexpr std::size_t MaxLanes(auto /*tag*/) { return kLanes; }

// Making vectors, and moving them to and from memory

template <class Lane>
HWY_INLINE auto Set(ScalableTag<Lane> tag, std::type_identity_t<Lane> x) {
  return Vec<decltype(tag)>{x, x, x, x, x, x, x, x};
}
HWY_INLINE auto Zero(auto tag) { return Set(tag, 0); }
HWY_INLINE auto Iota(auto tag, auto first) {
  return Vec<decltype(tag)>{0, 1, 2, 3, 4, 5, 6, 7} + Set(tag, first);
}
HWY_INLINE auto BitCast(auto tag, auto v) { return __builtin_bit_cast(Vec<decltype(tag)>, v); }
HWY_INLINE auto GetLane(auto v) { return v[0]; }

HWY_INLINE auto LoadU(auto tag, const auto* from) {
  Vec<decltype(tag)> v;
  std::memcpy(&v, __builtin_assume_aligned(from, sizeof(*from)), sizeof(v));
  return v;
}
HWY_INLINE void StoreU(auto v, auto /*tag*/, auto* to) {
  std::memcpy(__builtin_assume_aligned(to, sizeof(*to)), &v, sizeof(v));
}
HWY_INLINE auto MaskedLoad(Truths mask, auto tag, const auto* from) {
  auto v = Zero(tag);
  for (std::size_t i = 0; i < kLanes; ++i) v[i] = mask[i] != 0 ? from[i] : 0;
  return v;
}
HWY_INLINE void BlendedStore(auto v, Truths mask, auto /*tag*/, auto* to) {
  for (std::size_t i = 0; i < kLanes; ++i) {
    if (mask[i] != 0) to[i] = v[i];
  }
}

// Masks

HWY_INLINE Truths FirstN(auto /*tag*/, std::size_t count) {
  return Iota(ScalableTag<std::uint32_t>(), 0) < static_cast<std::uint32_t>(count);
}
HWY_INLINE Truths RebindMask(auto /*tag*/, Truths mask) { return mask; }
HWY_INLINE Truths IsNaN(F32 v) { return v != v; }
HWY_INLINE auto IfThenElse(Truths mask, auto yes, auto no) { return mask != 0 ? yes : no; }
HWY_INLINE auto IfThenZeroElse(Truths mask, auto no) { return IfThenElse(mask, decltype(no){}, no); }

// Lane by lane

HWY_INLINE auto And(auto a, auto b) { return a & b; }
HWY_INLINE auto Or(auto a, auto b) { return a | b; }
HWY_INLINE auto Xor(auto a, auto b) { return a ^ b; }
template <int Places>
HWY_INLINE auto ShiftLeft(auto v) {
  return v << Places;
}
template <int Places>
HWY_INLINE auto ShiftRight(auto v) {
  return v >> Places;
}

HWY_INLINE F32 Abs(F32 v) { return __builtin_elementwise_abs(v); }
HWY_INLINE F32 Max(F32 a, F32 b) { return __builtin_elementwise_max(a, b); }
HWY_INLINE F32 Min(F32 a, F32 b) { return __builtin_elementwise_min(a, b); }
HWY_INLINE F32 Round(F32 v) { return __builtin_elementwise_rint(v); }
HWY_INLINE F32 MulAdd(F32 a, F32 b, F32 c) { return __builtin_elementwise_fma(a, b, c); }
HWY_INLINE F32 MulSub(F32 a, F32 b, F32 c) { return MulAdd(a, b, -c); }
HWY_INLINE F32 NegMulAdd(F32 a, F32 b, F32 c) { return MulAdd(-a, b, c); }

// All heads of a token share these, so they can be scalar.
HWY_INLINE F32 Sin(ScalableTag<float> /*tag*/, F32 v) { return __builtin_elementwise_sin(v); }
HWY_INLINE F32 Cos(ScalableTag<float> /*tag*/, F32 v) { return __builtin_elementwise_cos(v); }

// Across lanes

HWY_INLINE F32 InterleaveLower(auto /*tag*/, F32 a, F32 b) {
  return __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
}
HWY_INLINE F32 InterleaveUpper(auto /*tag*/, F32 a, F32 b) {
  return __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
}
HWY_INLINE F32 ConcatLowerLower(auto /*tag*/, F32 high, F32 low) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11);
}
HWY_INLINE F32 ConcatUpperUpper(auto /*tag*/, F32 high, F32 low) {
  return __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

// The unordered sum's order is the processor's choice, so this one is written out.
HWY_INLINE F32 SumOfLanes(auto /*tag*/, F32 v) {
  v += __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3);
  v += __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5);
  return v + __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6);
}
HWY_INLINE F32 MaxOfLanes(auto tag, F32 v) { return Set(tag, __builtin_reduce_max(v)); }

HWY_INLINE F32 ConvertTo(ScalableTag<float> /*tag*/, Vec<ScalableTag<std::int32_t>> v) {
  return __builtin_convertvector(v, F32);
}
HWY_INLINE auto TruncateTo(auto tag, U32 v) { return __builtin_convertvector(v, Vec<decltype(tag)>); }

// Between 16 and 32 bits. Those of fp16 follow core/float16.hpp, as the base extension has no such type.

HWY_INLINE U32 PromoteTo(ScalableTag<std::uint32_t> /*tag*/, U16 v) {
  return __builtin_convertvector(v, U32);
}
// Only for values that fit.
HWY_INLINE U16 DemoteTo(ScalableTag<std::uint16_t> /*tag*/, auto v) {
  return __builtin_convertvector(v, U16);
}

constexpr std::uint32_t kBiasDifference = (127U - 15) << 23;

HWY_INLINE F32 PromoteTo(ScalableTag<float> floats, U16 v) {
  constexpr ScalableTag<std::uint32_t> kWords;
  const U32 bits = PromoteTo(kWords, v);
  const U32 magnitude = bits & 0x7fff;
  U32 wide = (magnitude << 13) + kBiasDifference;
  wide = magnitude >= 0x7c00 ? wide | 0x7f800000 : wide;
  wide = magnitude < 0x400 ? BitCast(kWords, __builtin_convertvector(magnitude, F32) * 0x1p-24F) : wide;
  return BitCast(floats, (bits & 0x8000) << 16 | wide);
}

HWY_INLINE U16 DemoteTo(ScalableTag<float16_t> /*tag*/, F32 v) {
  constexpr ScalableTag<std::uint32_t> kWords;
  const U32 bits = BitCast(kWords, v);
  const U32 magnitude = bits & 0x7fffffff;
  U32 narrow = (magnitude - kBiasDifference + 0xfff + (magnitude >> 13 & 1)) >> 13;
  narrow = magnitude < 0x38800000 ? BitCast(kWords, Abs(v) + 0.5F) - 0x3f000000 : narrow;
  narrow = magnitude >= 0x47800000 ? Set(kWords, 0x7c00) : narrow;
  narrow = IsNaN(v) ? 0x7e00 | (magnitude >> 13 & 0x3ff) : narrow;
  return __builtin_convertvector((bits >> 16 & 0x8000) | narrow, U16);
}

}  // namespace hwy::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(readability-identifier-naming)

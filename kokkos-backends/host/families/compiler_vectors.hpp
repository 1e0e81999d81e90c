#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// The part of Highway's interface that simd/ uses, on the compiler's vectors, for processors where Highway's
// own do not serve. A target's header defines Highway's macros and kLanes before it includes this one, and
// afterwards adds the ops that C++ has no operator for. An op that a new kernel needs is added likewise.

// NOLINTBEGIN(readability-identifier-naming): Highway's names
HWY_BEFORE_NAMESPACE();
namespace hwy::HWY_NAMESPACE {

// In a register every lane has 32 bits: narrower numbers are widened by loads, and narrowed by stores.
template <class Lane>
struct ScalableTag {
  using Held = std::conditional_t<sizeof(Lane) == 4, Lane, std::uint32_t>;
  using Vector [[gnu::vector_size(kLanes * sizeof(Held))]] = Held;
};
template <class Lane, class Tag>
using Rebind = ScalableTag<Lane>;
template <class Tag>
using Vec = typename Tag::Vector;

using F32 = Vec<ScalableTag<float>>;
using I32 = Vec<ScalableTag<std::int32_t>>;
using U32 = Vec<ScalableTag<std::uint32_t>>;
template <class Tag>
using Mask = I32;

constexpr std::size_t MaxLanes(auto /*tag*/) { return kLanes; }

// Making vectors, and moving them to and from memory

// Subtracting zero changes no number, not even zero's sign.
template <class Tag>
HWY_INLINE Vec<Tag> Set(Tag /*tag*/, typename Tag::Held x) {
  return x - Vec<Tag>{};
}
HWY_INLINE auto Zero(auto tag) { return Set(tag, 0); }
HWY_INLINE auto Iota(auto tag, auto first) {
  auto v = Zero(tag);
  for (std::size_t i = 0; i < kLanes; ++i) v[i] = i;
  return v + Set(tag, first);
}
HWY_INLINE auto BitCast(auto tag, auto v) { return __builtin_bit_cast(Vec<decltype(tag)>, v); }
HWY_INLINE auto GetLane(auto v) { return v[0]; }

template <class Lane>
requires(sizeof(Lane) == 4) HWY_INLINE auto LoadU(ScalableTag<Lane> tag, const Lane* from) {
  Vec<decltype(tag)> v;
  std::memcpy(&v, __builtin_assume_aligned(from, sizeof(Lane)), sizeof(v));
  return v;
}
template <class Lane>
requires(sizeof(Lane) == 4) HWY_INLINE
    void StoreU(Vec<ScalableTag<Lane>> v, ScalableTag<Lane> /*tag*/, Lane* to) {
  std::memcpy(__builtin_assume_aligned(to, sizeof(Lane)), &v, sizeof(v));
}
HWY_INLINE auto MaskedLoad(I32 mask, auto tag, const auto* from) {
  auto v = Zero(tag);
  for (std::size_t i = 0; i < kLanes; ++i) v[i] = mask[i] != 0 ? from[i] : 0;
  return v;
}
HWY_INLINE void BlendedStore(auto v, I32 mask, auto /*tag*/, auto* to) {
  for (std::size_t i = 0; i < kLanes; ++i) {
    if (mask[i] != 0) to[i] = v[i];
  }
}

// Masks

HWY_INLINE I32 FirstN(auto /*tag*/, std::size_t count) {
  return Iota(ScalableTag<std::uint32_t>(), 0) < static_cast<std::uint32_t>(count);
}
HWY_INLINE I32 RebindMask(auto /*tag*/, I32 mask) { return mask; }
HWY_INLINE I32 IsNaN(F32 v) { return v != v; }
HWY_INLINE auto IfThenElse(I32 mask, auto yes, auto no) { return mask != 0 ? yes : no; }
HWY_INLINE I32 Not(I32 mask) { return ~mask; }
HWY_INLINE auto IfThenElseZero(I32 mask, auto yes) { return IfThenElse(mask, yes, decltype(yes){}); }
HWY_INLINE auto IfThenZeroElse(I32 mask, auto no) { return IfThenElse(mask, decltype(no){}, no); }

// Lane by lane

HWY_INLINE auto And(auto a, auto b) { return a & b; }
HWY_INLINE auto Or(auto a, auto b) { return a | b; }
HWY_INLINE auto OrAnd(auto a, auto b, auto c) { return a | (b & c); }
HWY_INLINE auto Xor(auto a, auto b) { return a ^ b; }
template <int Places>
HWY_INLINE auto ShiftLeft(auto v) {
  return v << Places;
}
template <int Places>
HWY_INLINE auto ShiftRight(auto v) {
  return v >> Places;
}

// The target's.
HWY_INLINE F32 Max(F32 a, F32 b);
inline F32 MulAdd(F32 a, F32 b, F32 c);

HWY_INLINE I32 Max(I32 a, I32 b) { return a > b ? a : b; }
HWY_INLINE F32 MulSub(F32 a, F32 b, F32 c) { return MulAdd(a, b, -c); }
HWY_INLINE F32 NegMulAdd(F32 a, F32 b, F32 c) { return MulAdd(-a, b, c); }

HWY_INLINE F32 Abs(F32 v) { return __builtin_bit_cast(F32, __builtin_bit_cast(U32, v) & 0x7fffffff); }
HWY_INLINE F32 CopySign(F32 size, F32 sign) {
  return __builtin_bit_cast(
      F32, __builtin_bit_cast(U32, Abs(size)) | (__builtin_bit_cast(U32, sign) & 0x80000000));
}
HWY_INLINE F32 Sqrt(F32 v) {
  for (std::size_t i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
}
// Adding 2^23 rounds what is smaller, and what is larger is whole already.
HWY_INLINE F32 Round(F32 v) { return Abs(v) < 0x1p23F ? CopySign((Abs(v) + 0x1p23F) - 0x1p23F, v) : v; }

HWY_INLINE F32 ConvertTo(ScalableTag<float> /*tag*/, I32 v) { return __builtin_convertvector(v, F32); }
HWY_INLINE I32 NearestInt(F32 v) { return __builtin_convertvector(Abs(v) < 0x1p31F ? Round(v) : F32{}, I32); }
HWY_INLINE U32 PromoteTo(ScalableTag<std::uint32_t> /*tag*/, U32 v) { return v; }
// These two are only for values that are about to be stored, and DemoteTo for those that fit.
HWY_INLINE U32 DemoteTo(ScalableTag<std::uint16_t> tag, I32 v) { return BitCast(tag, v); }
HWY_INLINE U32 TruncateTo(auto /*tag*/, U32 v) { return v; }

// Across lanes

// Lane i is number `source(i)` among a's lanes and then b's.
template <class Source, std::size_t... Lane>
HWY_INLINE auto shuffle(auto a, auto b, Source /*source*/, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, Source{}(Lane)...);
}
HWY_INLINE auto shuffle(auto a, auto b, auto source) {
  return shuffle(a, b, source, std::make_index_sequence<kLanes>());
}

// Within each four lanes.
HWY_INLINE F32 InterleaveLower(auto /*tag*/, F32 a, F32 b) {
  return shuffle(a, b, [](std::size_t i) { return i % 2 * kLanes + i / 4 * 4 + i / 2 % 2; });
}
HWY_INLINE F32 InterleaveUpper(auto /*tag*/, F32 a, F32 b) {
  return shuffle(a, b, [](std::size_t i) { return i % 2 * kLanes + i / 4 * 4 + i / 2 % 2 + 2; });
}
HWY_INLINE F32 ConcatLowerLower(auto /*tag*/, F32 high, F32 low) {
  return shuffle(low, high, [](std::size_t i) { return i < kLanes / 2 ? i : i + kLanes / 2; });
}
HWY_INLINE F32 ConcatUpperUpper(auto /*tag*/, F32 high, F32 low) {
  return shuffle(low, high, [](std::size_t i) { return i < kLanes / 2 ? i + kLanes / 2 : i + kLanes; });
}

template <std::size_t Distance = kLanes / 2, class Tag>
HWY_INLINE Vec<Tag> MaxOfLanes(Tag tag, Vec<Tag> v) {
  v = Max(v, shuffle(v, v, [](std::size_t i) { return i ^ Distance; }));
  if constexpr (Distance > 1) v = MaxOfLanes<Distance / 2>(tag, v);
  return v;
}

}  // namespace hwy::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(readability-identifier-naming)

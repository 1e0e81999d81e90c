#pragma once

// POWER9's VSX, which Highway 1.0 has a number for but no ops.
#define HWY_VSX HWY_PPC8

#include <altivec.h>

// g++'s altivec.h takes these words.
#undef bool
#undef pixel
#undef vector

#include <hwy/base.h>
#include <hwy/detect_targets.h>

#include <cstddef>

#undef HWY_TARGET
#define HWY_TARGET HWY_VSX
#define HWY_NAMESPACE N_VSX
#define HWY_ALIGN alignas(16)
// A build for POWER10 could not inline its library's functions into those for POWER9.
#if defined(_ARCH_PWR9)
#define HWY_ATTR
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)
#else
#define HWY_ATTR __attribute__((target("cpu=power9")))
#define HWY_BEFORE_NAMESPACE() HWY_PUSH_ATTRIBUTES("cpu=power9") static_assert(true)
#define HWY_AFTER_NAMESPACE() HWY_POP_ATTRIBUTES static_assert(true)
#endif

namespace hwy::HWY_NAMESPACE {
constexpr std::size_t kLanes = 4;
}

#include "host/families/compiler_vectors.hpp"

// NOLINTBEGIN(readability-identifier-naming): Highway's names
HWY_BEFORE_NAMESPACE();
namespace hwy::HWY_NAMESPACE {

HWY_INLINE F32 Max(F32 a, F32 b) { return vec_max(a, b); }
HWY_INLINE F32 MulAdd(F32 a, F32 b, F32 c) { return vec_madd(a, b, c); }

HWY_INLINE U32 LoadU(ScalableTag<std::uint16_t> tag, const std::uint16_t* from) {
  using Shorts = __vector unsigned short;
  unsigned long long all;
  std::memcpy(&all, from, sizeof(all));
  return BitCast(tag, vec_mergeh(__builtin_bit_cast(Shorts, vec_splats(all)), Shorts{}));
}
HWY_INLINE void StoreU(U32 v, ScalableTag<std::uint16_t> /*tag*/, std::uint16_t* to) {
  // Either half has all four, and a store takes the second without a move.
  const auto all = __builtin_bit_cast(__vector unsigned long long, vec_pack(v, v))[1];
  std::memcpy(to, &all, sizeof(all));
}
HWY_INLINE void StoreU(U32 v, ScalableTag<std::uint8_t> tag, std::uint8_t* to) {
  const auto shorts = vec_pack(v, v);
  const std::uint32_t all = BitCast(tag, vec_pack(shorts, shorts))[2];
  std::memcpy(to, &all, sizeof(all));
}

// In assembly, since altivec.h has these only if the whole file is compiled for POWER9.
HWY_INLINE F32 PromoteTo(ScalableTag<float> /*tag*/, U32 v) {
  F32 wide;
  asm("xvcvhpsp %x0, %x1" : "=wa"(wide) : "wa"(v));
  return wide;
}
HWY_INLINE U32 DemoteTo(ScalableTag<float16_t> /*tag*/, F32 v) {
  U32 narrow;
  asm("xvcvsphp %x0, %x1" : "=wa"(narrow) : "wa"(v));
  return narrow;
}

}  // namespace hwy::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(readability-identifier-naming)

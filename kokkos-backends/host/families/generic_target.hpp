#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

// Any processor: the compiler's vectors with no more than the instructions that it assumes. It needs no
// Highway, and so defines the macros that simd/ uses.

#define HWY_AVX3 1
#define HWY_AVX2 2
#define HWY_NEON 3
#define HWY_RVV 4
#define HWY_GENERIC 5
#define HWY_TARGET HWY_GENERIC
#define HWY_NAMESPACE N_GENERIC
#define HWY_ARCH_X86 0
#define HWY_ARCH_PPC 0
#define HWY_ARCH_RVV 0
#define HWY_INLINE inline __attribute__((always_inline))
#define HWY_NOINLINE __attribute__((noinline))
#define HWY_RESTRICT __restrict__
#define HWY_ALIGN alignas(16)
#define HWY_ATTR
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)

// NOLINTBEGIN(readability-identifier-naming): Highway's names
namespace hwy {
struct float16_t {
  std::uint16_t bits;
};
namespace HWY_NAMESPACE {
constexpr std::size_t kLanes = 4;
}
}  // namespace hwy

#include "host/families/compiler_vectors.hpp"
#include "host/families/narrow_lanes.hpp"

namespace hwy::HWY_NAMESPACE {

HWY_INLINE F32 Max(F32 a, F32 b) { return a > b ? a : b; }

#ifdef FP_FAST_FMAF

HWY_INLINE F32 MulAdd(F32 a, F32 b, F32 c) {
  for (std::size_t i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

#else

using F64 [[gnu::vector_size(16)]] = double;
using I64 [[gnu::vector_size(16)]] = std::int64_t;

// Rounded towards zero, with the last bit set if that lost anything. Rounding it again, to a float, is then
// the same as rounding once (Boldo and Melquiond, 2008).
HWY_INLINE F64 add_rounding_to_odd(F64 a, F64 b) {
  const F64 sum = a + b;
  const F64 of_b = sum - a;
  const F64 outwards = ((a - (sum - of_b)) + (b - of_b)) * sum;
  const I64 is_too_far = outwards < 0;
  return __builtin_bit_cast(
      F64, (__builtin_bit_cast(I64, sum) + is_too_far) | ((is_too_far | (outwards > 0)) & 1));
}

// Without the instruction, the C library's takes a hundred cycles. A product of floats is exact in a double.
inline F32 MulAdd(F32 a, F32 b, F32 c) {
  const F64 low = add_rounding_to_odd(F64{a[0], a[1]} * F64{b[0], b[1]}, F64{c[0], c[1]});
  const F64 high = add_rounding_to_odd(F64{a[2], a[3]} * F64{b[2], b[3]}, F64{c[2], c[3]});
  return __builtin_convertvector(__builtin_shufflevector(low, high, 0, 1, 2, 3), F32);
}

#endif

}  // namespace hwy::HWY_NAMESPACE
// NOLINTEND(readability-identifier-naming)

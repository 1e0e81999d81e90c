#pragma once

#include <hwy/base.h>
#include <hwy/detect_targets.h>

#include <cstddef>

// RISC-V's vector extension.
//
// Highway's own RISC-V vectors have no size at compile time, so they cannot be members or stand in arrays, as
// a tile's sums do. These are clang's vectors of 8 lanes. It gives each a pair of registers and sets the
// length, so one program has the same bits whatever the processor's registers hold.

#undef HWY_TARGET
#define HWY_TARGET HWY_RVV
#define HWY_NAMESPACE N_RVV
#define HWY_ALIGN alignas(32)
#define HWY_ATTR __attribute__((target("arch=+v")))
#define HWY_BEFORE_NAMESPACE() HWY_PUSH_ATTRIBUTES("arch=+v") static_assert(true)
#define HWY_AFTER_NAMESPACE() HWY_POP_ATTRIBUTES static_assert(true)

namespace hwy::HWY_NAMESPACE {
constexpr std::size_t kLanes = 8;
}

#include "host/families/compiler_vectors.hpp"
#include "host/families/narrow_lanes.hpp"

// NOLINTBEGIN(readability-identifier-naming): Highway's names
HWY_BEFORE_NAMESPACE();
namespace hwy::HWY_NAMESPACE {

HWY_INLINE F32 Max(F32 a, F32 b) { return __builtin_elementwise_max(a, b); }
HWY_INLINE F32 MulAdd(F32 a, F32 b, F32 c) { return __builtin_elementwise_fma(a, b, c); }

}  // namespace hwy::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(readability-identifier-naming)

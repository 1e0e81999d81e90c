#pragma once

#include <memory>

#include "host/tile.hpp"
#include "ops/kernels.hpp"

// What each compilation of simd/ offers. The namespaces are Highway's names for its targets. `bf16`
// multiplies when both factors are bf16.
namespace lockstep::host {

namespace N_AVX2 {
extern const Multiplier kFloatMultiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16);
}  // namespace N_AVX2

namespace N_AVX3 {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kBf16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16);
}  // namespace N_AVX3

}  // namespace lockstep::host

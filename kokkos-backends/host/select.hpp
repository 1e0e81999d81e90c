#pragma once

#include <memory>
#include <vector>

#include "host/tile.hpp"
#include "ops/kernels.hpp"

namespace lockstep::host {

// An instruction set that this processor has. `multiplier` serves when both factors are bf16.
struct Choice {
  ops::InstructionSet set;
  Multiplier multiplier;
  std::unique_ptr<ops::Kernels> (*make_kernels)(const Multiplier& bf16, const Multiplier* integers);
  const Multiplier* integers = nullptr;  // in its place, for a 16-bit product that may round
};

// Beside `portable`, with the widest last. Each processor family defines it in families/.
std::vector<Choice> find_choices();

// What each compilation of simd/ offers. The namespaces are Highway's names for its targets.

namespace N_GENERIC {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_GENERIC

namespace N_AVX2 {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_AVX2

namespace N_AVX3 {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
extern const Multiplier kBf16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_AVX3

namespace N_NEON {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
extern const Multiplier kBf16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_NEON

namespace N_RVV {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_RVV

namespace N_VSX {
extern const Multiplier kFloatMultiplier;
extern const Multiplier kInt16Multiplier;
std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers);
}  // namespace N_VSX

}  // namespace lockstep::host

#include "host/amx.hpp"
#include "host/select.hpp"

namespace lockstep::host {
namespace {

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
}

}  // namespace

std::vector<Choice> find_choices() {
  using ops::InstructionSet;
  std::vector<Choice> found;
  if (has_avx2())
    found.push_back(
        {InstructionSet::avx2, N_AVX2::kFloatMultiplier, N_AVX2::make_kernels, &N_AVX2::kInt16Multiplier});
  if (has_avx512())
    found.push_back(
        {InstructionSet::avx512, N_AVX3::kFloatMultiplier, N_AVX3::make_kernels, &N_AVX3::kInt16Multiplier});
#ifdef LOCKSTEP_BF16_INSTRUCTIONS
  if (has_avx512() && __builtin_cpu_supports("avx512bf16")) {
    found.push_back({InstructionSet::avx512_bf16, N_AVX3::kBf16Multiplier, N_AVX3::make_kernels});
    if (const std::optional<Multiplier> tiles = amx::acquire(N_AVX3::kBf16Multiplier))
      found.push_back({InstructionSet::amx, *tiles, N_AVX3::make_kernels});
  }
#endif
  return found;
}

}  // namespace lockstep::host

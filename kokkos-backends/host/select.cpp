#include "host/select.hpp"

#include "portable/kernels.hpp"

namespace lockstep::ops {
namespace {

const host::Tuned& tuned(InstructionSet set) {
  return set == InstructionSet::avx512 ? host::N_AVX3::kTuned : host::N_AVX2::kTuned;
}

}  // namespace

InstructionSet widest_instruction_set() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return InstructionSet::portable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
}

std::unique_ptr<Kernels> make_kernels(InstructionSet set) {
  if (set == InstructionSet::portable) return std::make_unique<portable::Kernels>();
  return tuned(set).make_kernels();
}

std::optional<double> measure_peak(InstructionSet set, double seconds) {
  if (set == InstructionSet::portable) return std::nullopt;
  return tuned(set).measure_peak(seconds);
}

}  // namespace lockstep::ops

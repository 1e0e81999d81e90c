#include "host/select.hpp"

#include <atomic>

#include "core/stopwatch.hpp"
#include "host/amx.hpp"
#include "host/workers.hpp"
#include "portable/kernels.hpp"

namespace lockstep::ops {
namespace {

bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
}

// The multipliers of the instruction sets after `portable`, as far as this processor has them.
std::vector<host::Multiplier> find_multipliers() {
  std::vector<host::Multiplier> found;
  if (has_avx2()) found.push_back(host::N_AVX2::kFloatMultiplier);
  if (has_avx512()) found.push_back(host::N_AVX3::kFloatMultiplier);
#ifdef LOCKSTEP_BF16_INSTRUCTIONS
  if (has_avx512() && __builtin_cpu_supports("avx512bf16")) {
    found.push_back(host::N_AVX3::kBf16Multiplier);
    if (const std::optional<host::Multiplier> amx = host::amx::acquire(found.back())) found.push_back(*amx);
  }
#endif
  return found;
}

const std::vector<host::Multiplier>& multipliers() {
  static const std::vector<host::Multiplier> all = find_multipliers();
  return all;
}

const host::Multiplier& multiplier_of(InstructionSet set) {
  return multipliers().at(static_cast<int>(set) - 1);
}

}  // namespace

InstructionSet widest_instruction_set() { return static_cast<InstructionSet>(multipliers().size()); }

std::unique_ptr<Kernels> make_kernels(InstructionSet set) {
  if (set == InstructionSet::portable) return std::make_unique<portable::Kernels>();
  if (set == InstructionSet::avx2) return host::N_AVX2::make_kernels(multiplier_of(set));
  return host::N_AVX3::make_kernels(multiplier_of(set));
}

std::optional<double> measure_peak(InstructionSet set, double seconds) {
  if (set == InstructionSet::portable) return std::nullopt;
  const host::Multiplier& multiplier = multiplier_of(set);
  const host::Workers workers(1);
  std::atomic<Index> flops = 0;
  const Stopwatch watch;
  workers.run("host::peak", workers.count(), [&](Index /*task*/, float* /*scratch*/) {
    double mine = 0;
    while (watch.seconds() < seconds) mine += multiplier.exercise();
    flops += static_cast<Index>(mine);
  });
  return static_cast<double>(flops) / watch.seconds();
}

}  // namespace lockstep::ops

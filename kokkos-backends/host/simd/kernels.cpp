#include "host/simd/kernels.hpp"

#include <atomic>

#include "core/stopwatch.hpp"
#include "host/select.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// More chains than any processor has multiply-adds in flight, and few enough for 16 registers.
constexpr Index kChains = 12;
constexpr Index kRepeats = 100'000;

HWY_NOINLINE float multiply_and_add(float seed) {
  const Floats factor = splat(1 - seed * 0x1p-20F);
  Floats chains[kChains];
  for (Index chain = 0; chain < kChains; ++chain) chains[chain] = splat(seed + chain);
  for (Index repeat = 0; repeat < kRepeats; ++repeat) {
    LOCKSTEP_UNROLL
    for (Floats& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  Floats total = zeros();
  for (const Floats& chain : chains) total += chain;
  return sum_of(total);
}

double measure_peak(double seconds) {
  const Workers workers(kLanes);
  std::atomic<Index> calls = 0;
  const Stopwatch watch;
  workers.run("host::peak", workers.count(), [&](Index /*task*/, float* sink) {
    Index mine = 0;
    for (; watch.seconds() < seconds; ++mine) *sink = multiply_and_add(1 + *sink * 0x1p-40F);
    calls += mine;
  });
  return 2.0 * kLanes * kChains * kRepeats * static_cast<double>(calls) / watch.seconds();
}

std::unique_ptr<ops::Kernels> make_kernels() { return std::make_unique<Kernels>(); }

}  // namespace

const Tuned kTuned{make_kernels, measure_peak};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

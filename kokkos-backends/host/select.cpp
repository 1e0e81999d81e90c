#include "host/select.hpp"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#include "core/stopwatch.hpp"
#include "host/workers.hpp"

namespace lockstep::ops {
namespace {

const std::vector<host::Choice>& choices() {
  static const std::vector<host::Choice> all = host::find_choices();
  return all;
}

const host::Choice& choice_of(InstructionSet set) {
  for (const host::Choice& choice : choices()) {
    if (choice.set == set) return choice;
  }
  throw std::logic_error("this processor has no " + std::string(name_of(set)));
}

}  // namespace

InstructionSet widest_instruction_set() {
  return choices().empty() ? InstructionSet::portable : choices().back().set;
}

std::unique_ptr<Kernels> make_kernels(InstructionSet set) {
  namespace generic = host::N_GENERIC;
  if (set == InstructionSet::portable)
    return generic::make_kernels(generic::kFloatMultiplier, &generic::kInt16Multiplier);
  const host::Choice& choice = choice_of(set);
  return choice.make_kernels(choice.multiplier, choice.integers);
}

std::optional<double> measure_peak(InstructionSet set, double seconds, Timing timing, Precision precision) {
  if (set == InstructionSet::portable) return std::nullopt;
  const host::Choice& choice = choice_of(set);
  const bool in_integers = precision != Precision::fp32 && choice.integers != nullptr;
  const host::Multiplier& multiplier = in_integers ? *choice.integers : choice.multiplier;
  const host::Workers workers(1);
  std::atomic<Index> flops = 0;
  std::atomic<Index> fastest_rates = 0;
  const Stopwatch watch;
  workers.run("host::peak", workers.count(), [&](Index /*task*/, float* /*scratch*/) {
    // A thread that starts late still needs a few moments to choose from.
    constexpr int kLeastBursts = 8;
    double fastest = 0;
    for (int bursts = 0; bursts < kLeastBursts || watch.seconds() < seconds; ++bursts) {
      const Stopwatch burst;
      const double done = multiplier.exercise();
      fastest = std::max(fastest, done / burst.seconds());
      flops += static_cast<Index>(done);
    }
    fastest_rates += static_cast<Index>(fastest);
  });
  return timing == Timing::fastest ? static_cast<double>(fastest_rates)
                                   : static_cast<double>(flops) / watch.seconds();
}

}  // namespace lockstep::ops

// The GPU program has no vector kernels for its host.
#include "portable/kernels.hpp"

namespace lockstep::ops {

InstructionSet widest_instruction_set() { return InstructionSet::portable; }

std::unique_ptr<Kernels> make_kernels(InstructionSet /*set*/) {
  return std::make_unique<portable::Kernels>();
}

std::optional<double> measure_peak(InstructionSet /*set*/, double /*seconds*/, Timing /*timing*/,
                                   Precision /*precision*/) {
  return std::nullopt;
}

}  // namespace lockstep::ops

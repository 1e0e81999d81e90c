#include <sys/auxv.h>

#include "host/select.hpp"

namespace lockstep::host {

// POWER8 has VSX too, but neither converts fp16 nor loads a vector in little-endian order.
std::vector<Choice> find_choices() {
  if ((getauxval(AT_HWCAP2) & PPC_FEATURE2_ARCH_3_00) == 0) return {};
  return {{ops::InstructionSet::vsx, N_VSX::kFloatMultiplier, N_VSX::make_kernels, &N_VSX::kInt16Multiplier}};
}

}  // namespace lockstep::host

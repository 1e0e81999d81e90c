#include <sys/auxv.h>

#include "host/select.hpp"

namespace lockstep::host {

// Linux gives each extension that has a one-letter name a bit, and sets V's only if this process may use it.
std::vector<Choice> find_choices() {
  if ((getauxval(AT_HWCAP) >> ('V' - 'A') & 1) == 0) return {};
  return {{ops::InstructionSet::rvv, N_RVV::kFloatMultiplier, N_RVV::make_kernels, &N_RVV::kInt16Multiplier}};
}

}  // namespace lockstep::host

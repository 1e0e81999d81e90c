#include <sys/auxv.h>

#include "host/select.hpp"

namespace lockstep::host {

// Linux's ABI requires NEON.
std::vector<Choice> find_choices() {
  using ops::InstructionSet;
  constexpr unsigned long kHasBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries do not name
  std::vector<Choice> found{
      {InstructionSet::neon, N_NEON::kFloatMultiplier, N_NEON::make_kernels, &N_NEON::kInt16Multiplier}};
  if ((getauxval(AT_HWCAP2) & kHasBf16) != 0)
    found.push_back({InstructionSet::neon_bf16, N_NEON::kBf16Multiplier, N_NEON::make_kernels});
  return found;
}

}  // namespace lockstep::host

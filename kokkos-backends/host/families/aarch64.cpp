#include "host/select.hpp"

namespace lockstep::host {

// Linux's ABI requires NEON.
std::vector<Choice> find_choices() {
  return {{ops::InstructionSet::neon, N_NEON::kFloatMultiplier, N_NEON::make_kernels}};
}

}  // namespace lockstep::host

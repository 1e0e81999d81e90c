#pragma once

#include <string>
#include <vector>

#include "core/random.hpp"
#include "support/process.hpp"

namespace lockstep::testing {

// A mesh, a ZeRO stage and an instruction set, for a model that divides into eight parts.
struct RandomLayout {
  RandomLayout(RandomKey key, int most_ranks, int most_stages);

  Launch launch;
  std::vector<std::string> overrides;
};

// Those of this processor that do not multiply in bf16, as overrides.
std::vector<std::string> instruction_sets_of_one_result();

}  // namespace lockstep::testing

#include "support/random_layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "ops/kernels.hpp"

namespace lockstep::testing {

RandomLayout::RandomLayout(RandomKey key, int most_ranks, int most_stages) {
  const auto draw = [&](std::string_view what, auto choices) {
    return static_cast<int>(key.at(what).bits() % choices);
  };
  const int tensor = 1 << draw("tensor", std::bit_width(static_cast<unsigned>(std::min(most_ranks, 8))));
  const int pipeline = 1 + draw("pipeline", std::min(most_ranks / tensor, most_stages));
  const int data = 1 + draw("data", std::min(most_ranks / tensor / pipeline, 4));
  launch.ranks = tensor * pipeline * data;
  launch.threads = launch.ranks > 2 ? 1 : 1 + draw("threads", 2);
  const std::vector<std::string> sets = instruction_sets_of_one_result();
  overrides = {fmt::format("--parallel.tensor={}", tensor),
               fmt::format("--parallel.pipeline={}", pipeline),
               fmt::format("--zero.stage={}", draw("stage", 4)),
               fmt::format("--train.recompute={}", draw("recompute", 2) == 0 ? "none" : "full"),
               fmt::format("--run.shared_memory={}", draw("shared memory", 3) > 0),
               sets[draw("set", sets.size())]};
}

std::vector<std::string> instruction_sets_of_one_result() {
  std::vector<std::string> overrides;
  for (const std::string_view name : ops::kInstructionSetNames) {
    const ops::InstructionSet set = ops::instruction_set_named(name).value_or(ops::InstructionSet::portable);
    if (ops::includes(ops::widest_instruction_set(), set) && !ops::multiplies_in_bf16(set))
      overrides.push_back(fmt::format("--run.instruction_set={}", name));
  }
  return overrides;
}

}  // namespace lockstep::testing

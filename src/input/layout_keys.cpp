#include "input/sections.hpp"

namespace lockstep::input {

std::vector<Key> layout_keys(Targets& targets) {
  using enum OnResume;

  // clang-format off
  return {
    {"zero.stage", count(targets.job.zero.stage, 0, 3), is("2"), free,
     "What the ranks shard. 0: nothing; 1 and 2: optimizer state and gradients; 3: the weights too."},
    {"zero.offload", only_word("none", {"cpu", "nvme"}), is("none"), free,
     "Where state is kept outside the device's memory."},
    {"zero.offload_path", not_supported("remove it"), unset(), free},

    {"parallel.tensor", only_one(), is("1"), guarded,
     "Ranks that share each layer's matrices."},
    {"parallel.pipeline", only_one(), is("1"), guarded,
     "Pipeline stages."},
  };
  // clang-format on
}

}  // namespace lockstep::input

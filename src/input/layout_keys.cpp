#include "input/layout_limits.hpp"
#include "input/sections.hpp"

namespace lockstep::input {

std::vector<Key> layout_keys(Targets& targets) {
  using enum OnResume;
  zero::Settings& zero = targets.job.zero;

  // clang-format off
  return {
    {"zero.stage", count(zero.stage, 0, 3), is("2"), free,
     "What the ranks shard. 0: nothing; 1 and 2: optimizer state and gradients; 3: the weights too."},
    {"zero.prefetch_depth", count(zero.prefetch_depth, 0, kMostDepth), is("1"), free,
     "At stage 3, how many layers ahead weights are fetched."},
    {"zero.reduce_depth", count(zero.reduce_depth, 0, kMostDepth), is("1"), free,
     "During how many further layers of the backward pass a gradient may travel."},
    {"zero.reduce_bucket", count(zero.buckets.reduce, kLeastBucket, kMostBucket), is("262144"), free,
     "The most elements of a gradient in one message between nodes."},
    {"zero.gather_bucket", count(zero.buckets.gather, kLeastBucket, kMostBucket), is("16777216"), free,
     "The most weights in one message between nodes."},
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

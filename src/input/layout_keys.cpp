#include "core/error.hpp"
#include "input/layout_limits.hpp"
#include "input/sections.hpp"
#include "optim/optimizer.hpp"

namespace lockstep::input {

std::vector<Key> layout_keys(Targets& targets) {
  using enum OnResume;
  zero::Settings& zero = targets.job.zero;
  train::Parallel& parallel = targets.job.parallel;
  constexpr Index kMostParts = 4096;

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

    {"parallel.tensor", count(parallel.tensor, 1, kMostParts), is("1"), noted,
     "Ranks that share each layer's heads and matrices."},
    {"parallel.pipeline", count(parallel.pipeline, 1, kMostParts), is("1"), noted,
     "Stages that the layers are dealt to. The ranks left over, after tensor and pipeline, are data-parallel."},
  };
  // clang-format on
}

void check_parallel(const train::Job& job) {
  if (job.model.takes_images() && job.parallel.tensor > 1) {
    throw SettingError("parallel.tensor",
                       "splits heads and feed-forward layers, which a convnet does not have; use 1, and more "
                       "data-parallel ranks or parallel.pipeline");
  }
  if (!optim::footprint(job.optimizer).compresses) return;
  for (const auto& [key, size] : {std::pair{"parallel.tensor", job.parallel.tensor},
                                  std::pair{"parallel.pipeline", job.parallel.pipeline}}) {
    if (size > 1)
      throw SettingError(key,
                         "splits the model, which 1-bit Adam needs whole on every rank; use 1, or adamw");
  }
}

}  // namespace lockstep::input

#pragma once

#include <string>

#include "aio/settings.hpp"
#include "comm/buckets.hpp"
#include "core/index.hpp"

namespace lockstep::zero {

// Where state is kept. The device is what the kernels work on: a GPU, or the CPU, whose host is itself.
enum class Tier { device, host, disk };

struct Offload {
  Tier optimizer = Tier::device;  // master weights and moments
  Tier weights = Tier::device;    // at stage 3, with the gradient sums
  std::string path;
  Index buffers = 4;
  Index piece = Index{1} << 20;  // the elements that an update takes at a time
  aio::Settings io;
};

// [zero], and train.reproducible
struct Settings {
  Index stage{};
  bool reproducible = true;
  comm::Buckets buckets;
  Index prefetch_depth = 1;  // in units
  Index reduce_depth = 1;
  Offload offload;
};

}  // namespace lockstep::zero

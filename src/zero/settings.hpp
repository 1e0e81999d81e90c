#pragma once

#include "comm/buckets.hpp"
#include "core/index.hpp"

namespace lockstep::zero {

// [zero], and train.reproducible
struct Settings {
  Index stage{};
  bool reproducible = true;
  comm::Buckets buckets;
  Index prefetch_depth = 1;  // in units
  Index reduce_depth = 1;
};

}  // namespace lockstep::zero

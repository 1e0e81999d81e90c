#pragma once

#include "core/index.hpp"

namespace lockstep::comm {

// The most elements in one message between nodes. Smaller ones let a sum move on sooner.
struct Buckets {
  Index reduce = Index{1} << 18;
  Index gather = Index{1} << 18;
};

}  // namespace lockstep::comm

#pragma once

#include "core/stopwatch.hpp"

namespace lockstep::ops {

// Names what is launched while it lives: an NVTX range on a GPU, and a Kokkos Tools region on a CPU. If
// LOCKSTEP_PROFILE is set, it also waits for the device at both ends, and the process prints the times when
// it ends. Only for the main thread.
class Region {
 public:
  // `name` must last as long as the process.
  explicit Region(const char* name);
  Region(const Region&) = delete;
  ~Region();

 private:
  const char* name_;
  Stopwatch watch_;
};

}  // namespace lockstep::ops

#pragma once

#include <functional>

#include "core/index.hpp"

namespace lockstep::ops {

// How often this thread has waited for the kernels, or copied between the host and the device.
inline thread_local Index host_transfers = 0;

// Runs nothing of what `launch` launches, and returns a function that does: on a GPU, as a CUDA graph.
std::function<void()> capture(const std::function<void()>& launch);

// Kernels that are launched again and again with the same arguments, and take a GPU less time than their
// launches take the host. Only the portable kernels and a GPU's libraries can be captured.
class Graph {
 public:
  // The first call lets the libraries make their plans, and shows whether the host has a part in the work. If
  // it has none, the second captures the launches.
  void run(const std::function<void()>& launch) {
    if (can_capture_ && !replay_) replay_ = capture(launch);
    if (replay_) return replay_();
    const Index before = host_transfers;
    launch();
    can_capture_ = host_transfers == before;
  }

 private:
  bool can_capture_ = false;
  std::function<void()> replay_;
};

}  // namespace lockstep::ops

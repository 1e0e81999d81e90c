#pragma once

namespace lockstep::ops {

// Work that cannot wait until a layer is done: a network moves nothing unless it is called. The tuned CPU
// kernels call it, on the thread that launched them.
class ProgressHook {
 public:
  virtual ~ProgressHook() = default;

  // While the other threads go on working. It must be brief, and launch no kernel.
  virtual void between_tasks() = 0;
  // It may launch kernels that need no scratch memory.
  virtual void between_kernels() = 0;
};

// Null if there is none.
inline thread_local ProgressHook* progress_hook = nullptr;

}  // namespace lockstep::ops

#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "ops/device.hpp"
#include "ops/kernels.hpp"

namespace lockstep::host {

// The rank's threads, each with scratch memory of its own.
class Workers {
 public:
  explicit Workers(Index scratch_floats);

  Index count() const { return count_; }

  void set_progress_hook(ops::ProgressHook* hook) {
    hook_ = hook;
    hook_thread_ = std::this_thread::get_id();
  }
  // Follows each task. One that is too long for a network to wait calls it too.
  void make_progress() const {
    if (has_hook()) hook_->between_tasks();
  }

  // Calls work(task, scratch) for each task below `tasks`. A thread takes its own even share first, in order,
  // so that it meets the rows that it left in its cache and the pages that it touched first. Then it helps
  // those that lag, from the far end of theirs.
  template <class Work>
  void run(const char* label, Index tasks, const Work& work) const {
    run_erased(label, tasks, &work, [](const void* erased, Index task, float* scratch) {
      (*static_cast<const Work*>(erased))(task, scratch);
    });
  }

  // Calls work(range) for the pieces of [0, total).
  template <class Work>
  void run_pieces(const char* label, Index total, Index length, const Work& work) const {
    run(label, ceil_div(total, length),
        [&](Index piece, float* /*scratch*/) { work(piece_of(total, length, piece)); });
  }

 private:
  using Call = void (*)(const void* work, Index task, float* scratch);
  void run_erased(const char* label, Index tasks, const void* work, Call call) const;
  bool has_hook() const { return hook_ != nullptr && std::this_thread::get_id() == hook_thread_; }

  // The tasks of one thread's share that nobody has taken yet, alone on its cache line.
  class alignas(128) Share {
   public:
    void reset(Range tasks);
    // A task's number, or -1 if none is left.
    Index take(bool first);

   private:
    std::atomic<std::uint64_t> ends_{0};
  };

  Index count_;
  Index scratch_floats_;
  ops::Allocation scratch_;
  mutable std::vector<Share> shares_;
  ops::ProgressHook* hook_ = nullptr;
  std::thread::id hook_thread_;
};

}  // namespace lockstep::host

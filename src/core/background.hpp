#pragma once

#include <pthread.h>

#include <csignal>
#include <future>
#include <utility>

#include "core/processors.hpp"

namespace lockstep {

// Runs `work` on a thread that takes no signals, and may call neither MPI nor HDF5. Destroying the future
// joins the thread.
template <class Work>
auto in_background(Work work) {
  // A thread inherits the mask that holds while it is started.
  struct BlockedSignals {
    sigset_t before{};
    BlockedSignals() {
      sigset_t all{};
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    BlockedSignals(const BlockedSignals&) = delete;
    BlockedSignals& operator=(const BlockedSignals&) = delete;
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  };
  const BlockedSignals blocked;
  return std::async(std::launch::async, [work = std::move(work)]() mutable {
    bind_this_thread(own_processors);
    return work();
  });
}

}  // namespace lockstep

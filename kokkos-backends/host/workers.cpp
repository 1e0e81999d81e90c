#include "host/workers.hpp"

#include <Kokkos_Core.hpp>

namespace lockstep::host {

void Workers::Share::reset(Range tasks) {
  ends_.store(static_cast<std::uint64_t>(tasks.begin) << 32 | tasks.end, std::memory_order_relaxed);
}

// Relaxed is enough: the counter only hands out numbers, and the launch's barriers order the data.
Index Workers::Share::take(bool first) {
  std::uint64_t ends = ends_.load(std::memory_order_relaxed);
  for (;;) {
    const Range left{static_cast<Index>(ends >> 32), static_cast<Index>(ends & 0xffffffff)};
    if (left.empty()) return -1;
    const std::uint64_t rest = first ? ends + (std::uint64_t{1} << 32) : ends - 1;
    if (ends_.compare_exchange_weak(ends, rest, std::memory_order_relaxed))
      return first ? left.begin : left.end - 1;
  }
}

Workers::Workers(Index scratch_floats)
    : count_(ops::thread_count()),
      scratch_floats_(scratch_floats),
      scratch_("host::scratch", count_ * scratch_floats * Index{sizeof(float)}),
      shares_(count_) {}

void Workers::run_erased(const char* label, Index tasks, const void* work, Call call) const {
  float* const scratch = vector_of<float>(scratch_.memory()).data;
  // A launch would take longer than a small message's sum.
  if (tasks == 1 && !has_hook()) return call(work, 0, scratch);
  const Index threads = std::min(count_, tasks);
  for (Index thread = 0; thread < threads; ++thread) shares_[thread].reset(share_of(tasks, threads, thread));

  using Policy = Kokkos::RangePolicy<Kokkos::DefaultHostExecutionSpace, Kokkos::IndexType<Index>>;
  Kokkos::parallel_for(label, Policy(0, threads, Kokkos::ChunkSize(1)), [&](Index thread) {
    // Looking at every share would cost a many-core node more than the imbalance does.
    constexpr Index kNeighbours = 4;
    for (Index step = 0; step < std::min(threads, kNeighbours); ++step) {
      Share& share = shares_[(thread + step) % threads];
      for (Index task = share.take(step == 0); task >= 0; task = share.take(step == 0)) {
        call(work, task, scratch + thread * scratch_floats_);
        make_progress();
      }
    }
  });
  if (has_hook()) hook_->between_kernels();
}

}  // namespace lockstep::host

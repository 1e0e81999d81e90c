#include "comm/shared_memory.hpp"

#include <atomic>
#include <exception>
#include <filesystem>

namespace lockstep::comm {

Index room_for_shared_memory() {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space("/dev/shm", error);
  // MPI's own queues live there too, and grow as they are used.
  return error ? 0 : static_cast<Index>(space.available / 2);
}

SharedMemory::SharedMemory(const Communicator& node, Index bytes, const std::function<void(std::byte*)>& fill,
                           Index room)
    : node_(node) {
  constexpr std::string_view kAwaited = "the node's first rank to fill the shared memory";
  const bool fits = node.max(node.is_root() && bytes <= room ? 1 : 0, kAwaited) > 0;
  if (fits && node.size() > 1) open_window(bytes);
  node.agree(kAwaited, [&] {
    if (window_ == MPI_WIN_NULL) {
      copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
      data_ = copy_.get();
    }
    if (node.is_root()) fill(data_);
    std::atomic_thread_fence(std::memory_order_release);
  });
  std::atomic_thread_fence(std::memory_order_acquire);
  if (is_replicated()) node.broadcast(std::span(data_, bytes), 0, kAwaited);
}

// Freeing a window waits for all its ranks, and after an error this one may be leaving alone.
SharedMemory::~SharedMemory() {
  if (window_ == MPI_WIN_NULL || std::uncaught_exceptions() > 0) return;
  node_.barrier("the others to finish with the shared memory");
  MPI_Win_free(&window_);
}

void SharedMemory::open_window(Index bytes) {
  // MPI promises no alignment, and an empty window has no address.
  constexpr Index kAlignment = alignof(std::max_align_t);
  MPI_Aint size = node_.is_root() ? bytes + kAlignment : 0;
  void* base = nullptr;
  int unit = 1;
  MPI_Win_allocate_shared(size, unit, MPI_INFO_NULL, node_.handle(), &base, &window_);
  MPI_Win_shared_query(window_, 0, &size, &unit, &base);
  auto space = static_cast<std::size_t>(size);
  data_ = static_cast<std::byte*>(std::align(kAlignment, bytes, base, space));
}

}  // namespace lockstep::comm

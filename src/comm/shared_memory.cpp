#include "comm/shared_memory.hpp"

#include <atomic>
#include <span>

namespace lockstep::comm {

int SharedMemory::copies(const Communicator& node, Index bytes) {
  const bool fits = node.is_root() && bytes <= room_for_windows() / 2;
  return node.max(fits ? 1 : 0, "the node's first rank to look for shared memory") > 0 ? 1 : node.size();
}

SharedMemory::SharedMemory(const Communicator& node, Index bytes,
                           const std::function<void(std::byte*)>& fill) {
  constexpr std::string_view kAwaited = "the node's first rank to fill the shared memory";
  if (copies(node, bytes) < node.size()) window_.emplace(node, bytes);
  is_replicated_ = node.size() > 1 && !window_;
  node.agree(kAwaited, [&] {
    if (!window_) copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    data_ = window_ ? window_->memory().data : copy_.get();
    if (window_ && node.is_root()) window_->claim({0, bytes});
    if (node.is_root()) fill(data_);
    std::atomic_thread_fence(std::memory_order_release);
  });
  std::atomic_thread_fence(std::memory_order_acquire);
  if (is_replicated()) node.broadcast(std::span(data_, bytes), 0, kAwaited);
}

}  // namespace lockstep::comm

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "comm/communicator.hpp"

namespace lockstep::comm {

// The free space behind MPI's shared windows. A window beyond it ends in SIGBUS, and not in an error.
Index room_for_shared_memory();

// Bytes that one rank of a node writes once, and all of them read. Making and destroying it are collective.
class SharedMemory {
 public:
  // `fill` runs on the node's first rank and must not communicate; all ranks throw what it throws. If `bytes`
  // exceeds that rank's `room`, each rank gets a copy of its own. `node` must outlive this.
  SharedMemory(const Communicator& node, Index bytes, const std::function<void(std::byte*)>& fill,
               Index room = room_for_shared_memory());
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  // Aligned for any number.
  const std::byte* data() const { return data_; }
  // Whether there was no room for a shared copy.
  bool is_replicated() const { return node_.size() > 1 && window_ == MPI_WIN_NULL; }

 private:
  void open_window(Index bytes);

  const Communicator& node_;
  MPI_Win window_ = MPI_WIN_NULL;
  std::unique_ptr<std::byte[]> copy_;
  std::byte* data_ = nullptr;
};

}  // namespace lockstep::comm

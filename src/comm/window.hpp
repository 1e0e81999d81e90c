#pragma once

#include <mpi.h>

#include "comm/communicator.hpp"
#include "core/view.hpp"

namespace lockstep::comm {

// How large a window this node can still hold. One beyond that would end in SIGBUS, and not in an error.
Index room_for_windows();

// The bytes of all windows that this process has claimed.
Index claimed_window_bytes();

// Zeroed memory that all ranks of a node see: one MPI shared-memory window, or the like where MPI has none.
// Its file has no name once it is open, so no other job can meet it and it ends with its last rank, however
// that ends.
class Window {
 public:
  // Collective, as is the destructor.
  Window(const Communicator& node, Index bytes);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // Begins on a page, at another address on each rank.
  Memory memory() const { return memory_; }

  // Makes this rank the one that pays for `part`: its pages are placed near this rank, huge where Linux
  // agrees, and count as its memory. Call it before any rank uses them.
  void claim(Range part);

 private:
  Communicator node_;  // its own: what it holds may be shared, and outlive the caller's
  MPI_Win handle_ = MPI_WIN_NULL;
  Memory own_mapping_;  // in place of MPI's
  Memory memory_;
  Memory second_mapping_;
  Index claimed_ = 0;
};

}  // namespace lockstep::comm

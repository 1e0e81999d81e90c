#pragma once

#include <vector>

#include "core/view.hpp"

namespace lockstep::plan {

// Places buffers in one workspace, so that those that are never open together share memory.
class MemoryPlan {
 public:
  // The default one is empty.
  struct Slot {
    Index number = -1;
    Index copies = 0;  // of a ring
    Index bytes = 0;   // of each
  };

  // The order of these calls is the order in time. A slot that is never closed lasts to the end.
  Slot open(Index bytes);
  void close(Slot slot);
  // Copies that the rounds take in turn. They outlast a round, so they are open from the very start, and only
  // close_rings closes them.
  Slot open_ring(Index bytes, Index copies);
  void close_rings();

  // Call once, after the last of the above.
  void place();
  Index bytes() const { return bytes_; }
  Index bytes(Slot slot) const;
  Memory at(Slot slot, Memory workspace, Index round = 0) const;

 private:
  struct Buffer {
    Range life;
    Range place;
  };

  std::vector<Buffer> buffers_;
  std::vector<Index> rings_;
  Index now_ = 0;  // moves on when a buffer opens after another has closed
  bool has_closed_ = false;
  Index bytes_ = 0;
};

}  // namespace lockstep::plan

#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "aio/queue.hpp"
#include "comm/communicator.hpp"
#include "ops/device.hpp"
#include "ops/stream.hpp"
#include "zero/extent.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// From the first page boundary in `memory` on, where direct I/O can reach it. Sharding's loans allow for
// that.
Memory whole_pages(Memory memory);

// A rank's room in every home, and the moves between them. What goes to or from the disk is whole pages.
class Storage {
 public:
  // Stands for a move that has been started. The default one is finished.
  struct Ticket {
    Index number = -1;
  };

  // Collective. Reserves the disk's space.
  Storage(const comm::Communicator& ranks, const Sharding& sharding);
  Storage(const Storage&) = delete;

  // Zeroed, beginning on a page, and lasting as long as this does.
  Extent allocate(const char* label, Home home, Index bytes);

  // A move follows the kernels that were launched before it. Both sides belong to it until it is waited for.
  Ticket start(const Extent& from, const Extent& to);
  // For that move and all earlier ones. Throws if the disk has failed.
  void wait(Ticket ticket);
  void finish() { wait({in_flight_.end - 1}); }

  // Between Extent::write and the next move.
  void flush() const;

 private:
  struct Move {
    // For the second leg of a move from the disk to a GPU.
    Memory staged, destination;
    ops::Event copied;
  };
  // Host memory through which one move between the disk and a GPU passes.
  struct Staging {
    Memory memory;
    Ticket user;
  };

  Memory take_staging(Index bytes);
  void start_copy(Move& move, Memory from, Memory to, Home destination);

  std::vector<ops::Allocation> on_device_;
  std::vector<ops::PinnedVector<std::byte>> on_host_;
  std::optional<aio::ScratchFile> file_;
  Range unused_;  // of the file
  std::vector<Staging> stagings_;
  Index stagings_taken_ = 0;
  ops::Stream stream_;
  ops::Event kernels_launched_;
  std::array<Move, aio::Queue::kSlots> moves_;
  Range in_flight_;
  std::unique_ptr<aio::Queue> queue_;  // last, so that it ends before the memory that it writes
};

}  // namespace lockstep::zero

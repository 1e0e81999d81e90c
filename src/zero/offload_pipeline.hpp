#pragma once

#include <array>
#include <functional>
#include <vector>

#include "zero/storage.hpp"

namespace lockstep::zero {

// A buffer, and what some work does with it. One that is only written must be written whole.
struct Operand {
  enum Access { none = 0, read = 1, written = 2, changed = read | written };

  const ShardedBuffer* buffer = nullptr;
  Access access = none;
};

// Runs work on one tier, the device or the host. Operands that live there are worked on in place. The others
// pass through a ring of staging buffers, a piece at a time: half of them are being filled ahead of the work,
// and the rest drain behind it.
class OffloadPipeline {
 public:
  using Operands = std::array<Operand, 4>;
  using Pieces = std::array<Piece, 4>;  // what each operand has of the range; empty if it is unused
  using Work = std::function<void(GroupId, Range, const Pieces&)>;

  // `storage` and `sharding` must outlive it.
  OffloadPipeline(Storage& storage, const Sharding& sharding, Tier tier);

  // Calls `work` for ranges that cover this `placement` of `groups`, in order. They begin on blocks. All is
  // back in its own tier on return.
  void run(Placement placement, Range groups, const Operands& operands, const Work& work);

 private:
  struct StagingBuffer {
    Extent extent;
    GroupId group = 0;
    Range range;
    Pieces pieces;
    Storage::Request last_move;
  };

  void load(StagingBuffer& staging, GroupId group, Range range, const Operands& operands);
  void move(StagingBuffer& staging, const Operands& operands, Operand::Access direction);

  Storage& storage_;
  const Sharding& sharding_;
  Tier tier_;
  std::vector<StagingBuffer> ring_;
};

}  // namespace lockstep::zero

#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <vector>

#include "zero/sharded_buffer.hpp"

namespace lockstep::zero {

// A buffer, and what some work does with it.
struct Operand {
  enum Access { none = 0, read = 1, written = 2, changed = read | written };

  const ShardedBuffer& buffer;
  Access access;
};

// Runs work on one tier, the device or the host. Operands that live there are worked on in place. The others
// pass through a ring of staging buffers, a piece at a time: half of them are being filled ahead of the work,
// and the rest drain behind it.
class OffloadPipeline {
 public:
  static constexpr std::size_t kMostOperands = 4;
  using Pieces = std::array<Piece, kMostOperands>;

  // `storage` and `sharding` must outlive it.
  OffloadPipeline(Storage& storage, const Sharding& sharding, Tier tier);

  // Calls work(group, range, pieces) for ranges that cover this `placement` of `groups`, in order. They begin
  // on blocks. There is a piece for each operand, empty if it is unused. One that is only written must be
  // written whole. All is back in its tier on return.
  template <class Work>
  void run(Placement placement, Range groups, std::initializer_list<Operand> operands, const Work& work) {
    Sweep sweep{placement, groups.end, operands, {groups.begin}};
    while (const StagingBuffer* const staging = await_piece(sweep)) {
      work(staging->group, staging->range, staging->pieces);
      store_piece(sweep);
    }
    storage_.finish();
  }

 private:
  struct StagingBuffer {
    Extent extent;
    GroupId group = 0;
    Range range;
    Pieces pieces;
    Storage::Request last_move;
  };
  struct Sweep {
    Placement placement;
    GroupId end;
    std::span<const Operand> operands;
    struct {
      GroupId group;
      Index piece = 0;
    } next;        // to be loaded
    Range loaded;  // the pieces' numbers, from the one being worked on
  };

  StagingBuffer& staging_of(Index number) { return ring_[number % std::ssize(ring_)]; }
  // Null at the end.
  const StagingBuffer* await_piece(Sweep& sweep);
  void store_piece(Sweep& sweep);
  bool load_next(Sweep& sweep);
  void move(const Sweep& sweep, StagingBuffer& staging, Operand::Access direction);

  Storage& storage_;
  const Sharding& sharding_;
  Tier tier_;
  std::vector<StagingBuffer> ring_;
};

}  // namespace lockstep::zero

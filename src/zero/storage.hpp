#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "aio/scratch_file.hpp"
#include "comm/communicator.hpp"
#include "ops/device.hpp"
#include "ops/stream.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Consecutive numbers in one of the tiers.
struct Extent {
  Tier tier = Tier::device;
  Range bytes;  // from one of these:
  std::byte* base = nullptr;
  const aio::ScratchFile* file = nullptr;
  Precision precision = Precision::fp32;

  Index size() const { return bytes.size() / bytes_per_element(precision); }
  Extent slice(Index first, Index count) const {
    const Index each = bytes_per_element(precision);
    return {tier, shift({first * each, (first + count) * each}, bytes.begin), base, file, precision};
  }
  // Unless it is on disk.
  Memory memory() const { return {base + bytes.begin, bytes.size()}; }

  // To and from the host's memory, at once and on any thread. Storage::flush must follow a write.
  void read_bytes(std::byte* to) const;
  void write_bytes(const std::byte* from) const;
  // The same for some of them, as floats.
  void read(Index first, std::span<float> to) const;
  void write(Index first, std::span<const float> from) const;
};

inline Extent on_device(Memory memory) { return {Tier::device, {0, memory.size}, memory.data}; }

// Memory that holds some range of a group's elements.
struct Piece {
  std::byte* data = nullptr;
  Range range;
  Precision precision = Precision::fp32;
  Index copy_stride = 0;  // in elements, if more copies of it follow

  Tensor row(Range part) const {
    return dense_tensor(data + (part.begin - range.begin) * bytes_per_element(precision), precision, 1,
                        part.size());
  }
  Tensor row() const { return row(range); }
  Memory at(Range part) const { return comm::bytes_of(row(part)); }
  Memory all() const { return at(range); }
  Vector<float> floats(Range part) const { return vector_of<float>(at(part)); }
  Piece copy(Index number) const {
    return {data + number * copy_stride * bytes_per_element(precision), range, precision};
  }
};

// Some range of every group, for the whole run, in any tier. It owns no memory.
class ShardedBuffer {
 public:
  // `extent` has `copies` of the trained groups, one copy after the other.
  ShardedBuffer(const Sharding& sharding, Placement placement, Extent extent,
                Precision precision = Precision::fp32, Index copies = 1, Members members = Members::all)
      : precision_(precision), copies_(copies), copy_stride_(sharding.elements(placement, members)) {
    Index first = 0;
    extent.precision = precision;
    for (GroupId group = 0; group < sharding.layout().trained_groups(); ++group) {
      const Range range = sharding.range(placement, group, members);
      groups_.push_back({range, extent.slice(first, range.size())});
      first += range.size();
    }
  }

  // Weights have the frozen groups too, each in its own place and type.
  void add_group(Range range, const Extent& extent) { groups_.push_back({range, extent}); }
  // From now on the group is held there instead.
  void move_to(GroupId group, Range range, const Extent& extent) { groups_[group] = {range, extent}; }

  Precision precision() const { return precision_; }
  Index copies() const { return copies_; }
  Range range(GroupId group) const { return groups_[group].range; }
  Tier tier(GroupId group) const { return groups_[group].extent.tier; }

  Extent all(GroupId group) const { return groups_[group].extent; }
  Extent at(GroupId group, Range part, Index copy = 0) const {
    return all(group).slice(part.begin - range(group).begin + copy * copy_stride_, part.size());
  }
  // Unless it is on disk.
  Piece of(GroupId group) const {
    return {all(group).memory().data, range(group), all(group).precision, copy_stride_};
  }

 private:
  struct Group {
    Range range;
    Extent extent;  // of the first copy
  };

  Precision precision_;
  Index copies_;
  Index copy_stride_;
  std::vector<Group> groups_;
};

// From the first page boundary in `memory` on, where direct I/O can reach it. The workspace allows for that.
Memory whole_pages(Memory memory);

// A rank's room in every tier, and the moves between them. What goes to or from the disk is whole pages.
class Storage {
 public:
  // Stands for a move that has been started. The default one is finished.
  struct Request {
    Index number = -1;
  };

  // Collective. Reserves the disk's space.
  Storage(const comm::Communicator& ranks, const Sharding& sharding);
  Storage(const Storage&) = delete;

  // Zeroed, beginning on a page, and lasting as long as this does.
  Extent allocate(const char* label, Tier tier, Index bytes);

  // A move follows the kernels that were launched before it. Both sides belong to it until it is waited for.
  Request start(const Extent& from, const Extent& to);
  // For that move and all earlier ones. Throws if the disk has failed.
  void wait(Request request);
  void finish() { wait({in_flight_.end - 1}); }

  // Between Extent::write and the next move.
  void flush() const;

 private:
  struct Move {
    // For the second leg of a move from the disk to a GPU.
    Memory bounced, destination;
    ops::Event copied;
  };
  // Host memory through which one move between the disk and a GPU passes.
  struct BounceBuffer {
    Memory memory;
    Request user;
  };

  Memory take_bounce_buffer(Index bytes);
  void start_copy(Move& move, Memory from, Memory to, Tier destination);

  std::vector<ops::Allocation> on_device_;
  std::vector<ops::PinnedVector<std::byte>> on_host_;
  std::optional<aio::ScratchFile> file_;
  Range unused_;  // of the file
  std::vector<BounceBuffer> bounces_;
  Index bounces_taken_ = 0;
  ops::Stream stream_;
  ops::Event kernels_launched_;
  std::array<Move, aio::Queue::kSlots> moves_;
  Range in_flight_;
  std::unique_ptr<aio::Queue> queue_;  // last, so that it ends before the memory that it writes
};

}  // namespace lockstep::zero

#pragma once

#include <vector>

#include "comm/collectives.hpp"
#include "ops/device.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Memory that holds some range of a group's elements.
struct Piece {
  std::byte* data = nullptr;
  Range range;
  Precision precision = Precision::fp32;

  Tensor row(Range part) const {
    return dense_tensor(data + (part.begin - range.begin) * bytes_per_element(precision), precision, 1,
                        part.size());
  }
  Tensor row() const { return row(range); }
  Memory at(Range part) const { return comm::bytes_of(row(part)); }
  Memory all() const { return at(range); }
  Vector<float> floats(Range part) const { return vector_of<float>(at(part)); }
};

// A piece of every group, for the whole run. There are `copies` of it all, `copy_stride()` elements apart.
class Holding {
 public:
  // In `memory`, or if that is empty, in memory of its own, which no other rank can read.
  Holding(const char* label, const Sharding& sharding, Kept kept, Precision precision, Index copies = 1,
          Memory memory = {})
      : elements_(sharding.elements(kept)),
        allocation_(label, memory.empty() ? copies * elements_ * bytes_per_element(precision) : 0) {
    std::byte* next = memory.empty() ? allocation_.memory().data : memory.data;
    for (GroupId group = 0; group < sharding.layout().group_count(); ++group) {
      pieces_.push_back({next, sharding.range(kept, group), precision});
      next += pieces_.back().all().size;
    }
  }

  Piece of(GroupId group, Index copy = 0) const {
    Piece piece = pieces_[group];
    piece.data += copy * elements_ * bytes_per_element(piece.precision);
    return piece;
  }
  Index copy_stride() const { return elements_; }

 private:
  Index elements_;
  ops::Allocation allocation_;
  std::vector<Piece> pieces_;
};

// Starts to fill `whole` with every rank's shard. This rank's is in `mine`, which may be `whole` itself.
inline comm::Ticket start_gather(comm::Collectives& collectives, const Layout& layout, GroupId group,
                                 const Piece& mine, const Piece& whole) {
  if (whole.range.empty()) return {};  // another stage's
  return collectives.start(
      comm::AllGather{mine.row(layout.shard(group, collectives.rank())), whole.row(), layout.shards(group)});
}

}  // namespace lockstep::zero

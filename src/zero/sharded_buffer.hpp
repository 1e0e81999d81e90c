#pragma once

#include <vector>

#include "comm/collectives.hpp"
#include "zero/storage.hpp"

namespace lockstep::zero {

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

// Starts to fill `whole` with every rank's shard. This rank's is in `mine`, which may be `whole` itself.
inline comm::Request start_gather(comm::Collectives& collectives, const Layout& layout, GroupId group,
                                  const Piece& mine, const Piece& whole) {
  if (whole.range.empty()) return {};  // another stage's
  return collectives.start(
      comm::AllGather{mine.row(layout.shard(group, collectives.rank())), whole.row(), layout.shards(group)});
}

// Some range of every group, for the whole run, in any tier. It owns no memory.
class ShardedBuffer {
 public:
  // `extent` has `copies` of the trained groups, one copy after the other. For weights, the frozen ones
  // follow.
  ShardedBuffer(const Sharding& sharding, Placement placement, Extent extent,
                Precision precision = Precision::fp32, Index copies = 1)
      : precision_(precision), copies_(copies), copy_stride_(sharding.elements(placement)) {
    Index first = 0;
    extent.precision = precision;
    for (GroupId group = 0; group < sharding.layout().group_count(); ++group) {
      const Range range = sharding.range(placement, group);
      groups_.push_back({range, extent.slice(first, range.size())});
      first += range.size();
    }
  }

  // From now on the group is held in `piece` instead.
  void move_to(GroupId group, const Piece& piece) { groups_[group] = {piece.range, on_device(piece.all())}; }

  Precision precision() const { return precision_; }
  Index copies() const { return copies_; }
  Range range(GroupId group) const { return groups_[group].range; }
  Tier tier(GroupId group) const { return groups_[group].extent.tier; }

  Extent all(GroupId group) const { return groups_[group].extent; }
  Extent at(GroupId group, Range part, Index copy = 0) const {
    return all(group).slice(part.begin - range(group).begin + copy * copy_stride_, part.size());
  }
  // Unless it is on disk.
  Piece of(GroupId group) const { return {all(group).memory().data, range(group), precision_, copy_stride_}; }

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

}  // namespace lockstep::zero

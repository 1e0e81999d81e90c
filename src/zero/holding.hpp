#pragma once

#include <vector>

#include "zero/piece.hpp"
#include "zero/storage.hpp"

namespace lockstep::zero {

// Some range of every group, for the whole run, in any home. It owns no memory.
class Holding {
 public:
  // `extent` has `copies` of the kept elements of all groups, one copy after the other.
  Holding(const Sharding& sharding, Kept kept, Precision precision, const Extent& extent, Index copies = 1)
      : precision_(precision), copies_(copies), copy_stride_(sharding.elements(kept)) {
    Range bytes;
    for (GroupId group = 0; group < sharding.layout().group_count(); ++group) {
      const Range range = sharding.range(kept, group);
      bytes = {bytes.end, bytes.end + range.size() * bytes_per_element(precision)};
      groups_.push_back({range, extent.slice(bytes)});
    }
  }

  // From now on the group is held in `piece` instead.
  void move_to(GroupId group, const Piece& piece) { groups_[group] = {piece.range, on_device(piece.all())}; }

  Precision precision() const { return precision_; }
  Index copies() const { return copies_; }
  Range range(GroupId group) const { return groups_[group].range; }
  Home home(GroupId group) const { return groups_[group].extent.home; }

  Extent at(GroupId group, Range part, Index copy = 0) const {
    const Index first = part.begin - range(group).begin + copy * copy_stride_;
    const Index bytes = bytes_per_element(precision_);
    return groups_[group].extent.slice({first * bytes, (first + part.size()) * bytes});
  }
  Extent all(GroupId group) const { return at(group, range(group)); }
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

#pragma once

#include "comm/collectives.hpp"
#include "zero/sharding.hpp"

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
inline comm::Ticket start_gather(comm::Collectives& collectives, const Layout& layout, GroupId group,
                                 const Piece& mine, const Piece& whole) {
  if (whole.range.empty()) return {};  // another stage's
  return collectives.start(
      comm::AllGather{mine.row(layout.shard(group, collectives.rank())), whole.row(), layout.shards(group)});
}

}  // namespace lockstep::zero

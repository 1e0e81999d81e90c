#pragma once

#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "ops/device.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Memory that holds some range of a group's elements.
struct Piece {
  std::byte* data = nullptr;
  Range range;
  Index element_bytes = 0;

  Memory at(Range part) const {
    return {data + (part.begin - range.begin) * element_bytes, part.size() * element_bytes};
  }
  Memory all() const { return at(range); }
  Tensor row(Range part, Precision precision) const {
    return dense_tensor(at(part).data, precision, 1, part.size());
  }
  Vector<float> floats(Range part) const { return vector_of<float>(at(part)); }
};

// A piece of every group, for the whole run. There are `copies` of it all, `copy_stride()` elements apart.
class Holding {
 public:
  Holding(const char* label, const Sharding& sharding, Kept kept, Index element_bytes, Index copies = 1)
      : elements_(sharding.elements(kept)), allocation_(label, copies * elements_ * element_bytes) {
    std::byte* next = allocation_.memory().data;
    for (GroupId group = 0; group < sharding.layout().group_count(); ++group) {
      pieces_.push_back({next, sharding.range(kept, group), element_bytes});
      next += pieces_.back().all().size;
    }
  }

  Piece of(GroupId group, Index copy = 0) const {
    Piece piece = pieces_[group];
    piece.data += copy * elements_ * piece.element_bytes;
    return piece;
  }
  Index copy_stride() const { return elements_; }

 private:
  Index elements_;
  ops::Allocation allocation_;
  std::vector<Piece> pieces_;
};

// All ranks start their exchanges in one order, and that alone matches the messages.
constexpr int kTag = 1;

// Starts to trade with every other rank: outgoing(peer) goes to it, and its answer arrives in incoming(peer).
template <class Outgoing, class Incoming>
void start_exchange(const comm::Communicator& ranks, comm::Pending& pending, const Outgoing& outgoing,
                    const Incoming& incoming) {
  // Each rank begins with another peer, so that none is everybody's first.
  for (int distance = 1; distance < ranks.size(); ++distance) {
    const int from = (ranks.rank() + ranks.size() - distance) % ranks.size();
    const int to = (ranks.rank() + distance) % ranks.size();
    const Memory in = incoming(from);
    const Memory out = outgoing(to);
    ranks.receive(std::span(in.data, in.size), from, kTag, pending);
    ranks.send(std::span(out.data, out.size), to, kTag, pending);
  }
  pending.test();
}

// Starts to fill `whole` with every rank's shard. This rank's is in `mine`, which may be `whole` itself.
inline void start_gather(const comm::Communicator& ranks, const Layout& layout, GroupId group,
                         const Piece& mine, const Piece& whole, comm::Pending& pending) {
  const Range shard = layout.shard(group, ranks.rank());
  if (mine.at(shard).data != whole.at(shard).data) ops::copy(mine.at(shard), whole.at(shard));
  start_exchange(
      ranks, pending, [&](int /*peer*/) { return mine.at(shard); },
      [&](int peer) { return whole.at(layout.shard(group, peer)); });
}

}  // namespace lockstep::zero

#include "comm/gpu/stream_collectives.hpp"

#include <algorithm>
#include <exception>

namespace lockstep::comm {
namespace {

std::unique_ptr<Link> make_link(const Communicator& ranks, ops::Target target) {
  if (ranks.size() == 1) return nullptr;
  const LinkKind kind = choose_link(ranks);
  return kind == LinkKind::nccl ? make_nccl_link(ranks)
                                : make_mpi_link(ranks, kind == LinkKind::staged, target);
}

}  // namespace

StreamCollectives::StreamCollectives(const Communicator& ranks, const Arithmetic& arithmetic,
                                     ops::Target target)
    : rank_(ranks.rank()),
      topology_(ranks.size(), 1),
      arithmetic_(arithmetic),
      link_(make_link(ranks, target)) {
  for (Slot& slot : slots_) {
    slot.exchange.to.resize(ranks.size());
    slot.exchange.from.resize(ranks.size());
    slot.terms.reserve(ranks.size());
  }
}

StreamCollectives::Slot& StreamCollectives::next_slot() {
  if (in_flight_.size() == Link::kMostInFlight) wait({in_flight_.begin}, "earlier messages");
  return slots_[in_flight_.end % Link::kMostInFlight];
}

Request StreamCollectives::launch() {
  const Index number = in_flight_.end++;
  if (link_) link_->start(number, slots_[number % Link::kMostInFlight].exchange);
  return {number};
}

Request StreamCollectives::start(const ReduceScatter& operands) {
  Slot& slot = next_slot();
  slot.sum = operands;
  slot.terms.clear();
  slot.exchange.gathers = false;
  const auto term_for = [&](int owner) {
    return rank_ < operands.contributors ? bytes_of(operands.term.slice_cols(operands.parts(owner)))
                                         : Vector<const std::byte>{};
  };
  const Index bytes = operands.sum.size * bytes_per_element(operands.term.precision);
  Index used = 0;
  for (int peer = 0; peer < topology_.ranks(); ++peer) {
    const bool arrives = peer != rank_ && peer < operands.contributors;
    slot.exchange.to[peer] = term_for(peer);
    slot.exchange.from[peer] = arrives ? operands.inbox.slice({used, used + bytes}) : Memory{};
    if (arrives) used += bytes;
    if (peer < operands.contributors)
      slot.terms.push_back(arrives ? slot.exchange.from[peer].data : term_for(rank_).data);
  }
  return launch();
}

Request StreamCollectives::start(const AllGather& operands) {
  Slot& slot = next_slot();
  slot.sum.reset();
  slot.exchange.gathers = true;
  for (int owner = 0; owner < topology_.ranks(); ++owner)
    slot.exchange.from[owner] = bytes_of(operands.whole.slice_cols(operands.parts(owner)));
  const Memory mine = slot.exchange.from[rank_];
  std::ranges::fill(slot.exchange.to, mine);
  if (operands.mine.data != mine.data && !mine.empty())
    arithmetic_.copy({operands.mine.data, mine.size}, mine);
  return launch();
}

// Its second exchange must have the same number on all ranks, so it does not wait its turn.
Request StreamCollectives::start(const Allreduce& operands) {
  if (topology_.ranks() == 1) return {};
  const ReduceScatter half = first_half(operands, rank_, topology_.ranks());
  const Tensor mine = operands.values.slice_cols(half.parts(rank_));
  wait(start(half), "the terms of a sum");
  if (mine.cols > 0) arithmetic_.convert(row_of(half.sum), mine);
  return start(AllGather{mine, operands.values, half.parts});
}

Request StreamCollectives::start(const Broadcast& operands) {
  const Index cols = operands.values.cols;
  const Partition parts = [cols, root = operands.root](int owner) {
    return Range{owner > root ? cols : 0, owner < root ? 0 : cols};
  };
  return start(AllGather{operands.values.slice_cols(parts(rank_)), operands.values, parts});
}

void StreamCollectives::progress() {
  if (link_) link_->progress();
}

void StreamCollectives::wait(Request request, std::string_view awaited) {
  for (; in_flight_.begin <= request.number; ++in_flight_.begin) {
    if (link_) link_->complete(in_flight_.begin, awaited);
    const Slot& slot = slots_[in_flight_.begin % Link::kMostInFlight];
    if (slot.sum) arithmetic_.finish(*slot.sum, {slot.sum->term.precision, slot.terms}, slot.sum->accumulate);
  }
}

void StreamCollectives::finish() {
  if (std::uncaught_exceptions() == 0) return wait({in_flight_.end - 1}, "the last messages");
  if (link_) link_->abandon();
  in_flight_.begin = in_flight_.end;
}

}  // namespace lockstep::comm

#include "comm/gpu/stream_collectives.hpp"

#include <exception>

#include "comm/gpu/communicators.hpp"

namespace lockstep::comm {
namespace {

class NcclLinks final : public Link {
 public:
  explicit NcclLinks(const Communicator& ranks) : links_(nccl_communicators(ranks.size())) {
    for (auto& link : links_) link = make_nccl_link(ranks);
  }

  void start(Index number, const Exchange& exchange) override {
    links_[number % links_.size()]->start(number / std::ssize(links_), exchange);
  }
  void progress() override {
    for (const auto& link : links_) link->progress();
  }
  void complete(Index number, std::string_view awaited) override {
    links_[number % links_.size()]->complete(number / std::ssize(links_), awaited);
  }
  void abandon() override {
    for (const auto& link : links_) link->abandon();
  }

 private:
  std::vector<std::unique_ptr<Link>> links_;
};

std::unique_ptr<Link> make_link(const Communicator& ranks, const Arithmetic& arithmetic, ops::Target target) {
  if (ranks.size() == 1) return nullptr;
  const LinkKind kind = choose_link(ranks);
  if (kind == LinkKind::nccl) return std::make_unique<NcclLinks>(ranks);
  return make_mpi_link(ranks, kind == LinkKind::staged, arithmetic, target);
}

}  // namespace

StreamCollectives::StreamCollectives(const Communicator& ranks, const Arithmetic& arithmetic,
                                     ops::Target target)
    : rank_(ranks.rank()),
      topology_(ranks.size(), 1),
      arithmetic_(arithmetic),
      link_(make_link(ranks, arithmetic, target)),
      terms_(ranks.size()) {}

Request StreamCollectives::launch(const Slot& slot) {
  if (slot.exchange.kind != Exchange::Kind::send_receive && slot.exchange.values.cols == 0) return {};
  if (in_flight_.size() == Link::kMostInFlight) wait({in_flight_.begin}, "earlier messages");
  const Index number = in_flight_.end++;
  const Slot& kept = slots_[number % Link::kMostInFlight] = slot;
  if (link_) link_->start(number, kept.exchange);
  return {number};
}

// A GPU is a node of its own.
Request StreamCollectives::start(const ReadTerms& operands) {
  operands.read(std::span(&operands.term.data, operands.contributors));
  return {};
}

Request StreamCollectives::start(const ExactReduceScatter& operands) {
  return launch(
      {{Exchange::Kind::reduce_scatter, operands.values, operands.parts, operands.inbox, operands.type}});
}

Request StreamCollectives::start(const ReduceScatter& operands) {
  const ConstTensor& term = operands.term;  // which an all-to-all only reads
  const Tensor values = dense_tensor(const_cast<std::byte*>(term.data), term.precision, 1, term.cols);
  return launch({{Exchange::Kind::all_to_all, values, operands.parts, operands.inbox}, operands.sum});
}

Request StreamCollectives::start(const AllGather& operands) {
  const Exchange exchange{Exchange::Kind::all_gather, operands.whole, operands.parts};
  const Memory mine = exchange.part(rank_);
  if (operands.mine.data != mine.data && !mine.empty())
    arithmetic_.copy({operands.mine.data, mine.size}, mine);
  return launch({exchange});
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

Request StreamCollectives::start(const SendReceive& operands) {
  return launch({{.kind = Exchange::Kind::send_receive, .messages = operands}});
}

void StreamCollectives::progress() {
  if (link_) link_->progress();
}

void StreamCollectives::wait(Request request, std::string_view awaited) {
  for (; in_flight_.begin <= request.number; ++in_flight_.begin) {
    if (link_) link_->complete(in_flight_.begin, awaited);
    const auto& [exchange, sum] = slots_[in_flight_.begin % Link::kMostInFlight];
    if (sum.empty()) continue;
    for (int from = 0; from < topology_.ranks(); ++from)
      terms_[from] = (from == rank_ ? exchange.part(rank_) : exchange.received(rank_, from)).data;
    arithmetic_.add_terms({exchange.values.precision, terms_}, 0, sum);
  }
}

void StreamCollectives::finish() {
  if (std::uncaught_exceptions() == 0) return wait({in_flight_.end - 1}, "the last messages");
  if (link_) link_->abandon();
  in_flight_.begin = in_flight_.end;
}

}  // namespace lockstep::comm

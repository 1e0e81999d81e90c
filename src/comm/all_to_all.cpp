#include "comm/all_to_all.hpp"

#include <numeric>
#include <vector>

#include "comm/transport.hpp"

namespace lockstep::comm {
namespace {

// As one row, with the padding.
Tensor rows_of(Tensor tensor, Range rows) {
  return dense_tensor(tensor.slice_rows(rows).data, tensor.precision, 1, rows.size() * tensor.stride);
}

class PairwiseAllToAll final : public AllToAll {
 public:
  PairwiseAllToAll(const Communicator& ranks, Transport& transport, Index bins)
      : ranks_(ranks),
        peers_(transport.collectives(ranks)),
        bins_(bins),
        rows_(ranks.size() * bins),
        outgoing_(ranks.size()),
        incoming_(ranks.size()) {
    sends_.reserve(ranks.size());
    receives_.reserve(ranks.size());
  }

  Matrix<const std::int32_t> announce(std::span<const std::int32_t> rows) override {
    ranks_.all_gather(rows, std::span(rows_), "the others' routers");
    const int me = ranks_.rank();
    const Range mine = bins_of(me);
    for (int peer = 0; peer < ranks_.size(); ++peer) {
      const Range theirs = bins_of(peer);
      Index before_mine = 0;
      for (int sender = 0; sender < me; ++sender) before_mine += count(sender, theirs);
      outgoing_[peer] = {count(me, theirs), peer == 0 ? 0 : outgoing_[peer - 1].own_rows().end, before_mine};
      incoming_[peer] = {count(peer, mine), peer == 0 ? 0 : incoming_[peer - 1].own_rows().end,
                         count(peer, {0, mine.begin})};
    }
    return {rows_.data(), ranks_.size(), bins_, bins_};
  }

  void dispatch(Tensor sorted, Tensor inbox) override { start(sorted, outgoing_, inbox, incoming_); }
  void combine(Tensor inbox, Tensor sorted) override { start(inbox, incoming_, sorted, outgoing_); }
  void wait() override { peers_.wait(request_, "the experts' tokens"); }

 private:
  // What goes between this rank and one other.
  struct Part {
    Index rows;
    Index own_first, their_first;

    Range own_rows() const { return {own_first, own_first + rows}; }
  };

  Range bins_of(int rank) const { return share_of(bins_, ranks_.size(), rank); }
  Index count(int rank, Range bins) const {
    const auto first = rows_.begin() + rank * bins_;
    return std::accumulate(first + bins.begin, first + bins.end, Index{0});
  }

  void start(Tensor from, const std::vector<Part>& sent, Tensor to, const std::vector<Part>& received) {
    const int me = ranks_.rank();
    sends_.clear();
    receives_.clear();
    for (int distance = 1; distance < ranks_.size(); ++distance) {
      const int after = (me + distance) % ranks_.size();
      const int before = (me + ranks_.size() - distance) % ranks_.size();
      if (sent[after].rows > 0) sends_.push_back({after, rows_of(from, sent[after].own_rows())});
      if (const Part& part = received[before]; part.rows > 0)
        receives_.push_back({before, rows_of(to, part.own_rows()), part.their_first * to.stride});
    }
    if (sent[me].rows > 0)
      ops::copy(bytes_of(rows_of(from, sent[me].own_rows())), bytes_of(rows_of(to, received[me].own_rows())));
    request_ = peers_.start(SendReceive{sends_, receives_, rows_of(from, {0, from.rows})});
  }

  const Communicator& ranks_;
  Collectives& peers_;
  Index bins_;
  std::vector<std::int32_t> rows_;  // [ranks, bins]
  std::vector<Part> outgoing_;      // by rank: of `sorted`
  std::vector<Part> incoming_;      // of the inbox
  std::vector<SendReceive::Part> sends_, receives_;
  Request request_;
};

}  // namespace

std::unique_ptr<AllToAll> make_all_to_all(const Communicator& ranks, Transport& transport, Index bins) {
  return std::make_unique<PairwiseAllToAll>(ranks, transport, bins);
}

}  // namespace lockstep::comm

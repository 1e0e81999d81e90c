#include "zero/gradients.hpp"

#include <algorithm>

namespace lockstep::zero {
namespace {

Index blocks_in(const Segment& segment) { return ceil_div(segment.in_group.size(), ops::kBlock); }

}  // namespace

Gradients::Gradients(const comm::Communicator& ranks, const Sharding& sharding, const ops::Kernels& kernels)
    : ranks_(ranks),
      sharding_(sharding),
      kernels_(kernels),
      kept_sums_("zero::gradient_sums", sharding, sharding.sums(), sizeof(float)),
      tensors_(sharding.layout().parameters().count()),
      groups_(sharding.layout().group_count()),
      blocks_per_rank_(most_blocks()),
      block_squares_("zero::block_squares", blocks_per_rank_ * Index{sizeof(float)}),
      my_squares_(blocks_per_rank_),
      all_squares_(blocks_per_rank_ * ranks.size()),
      squared_norms_(tensors_.size()) {
  Index blocks = 0;
  for (GroupId group = 0; group < std::ssize(groups_); ++group) {
    groups_[group].sum = kept_sums_.of(group);
    groups_[group].first_block = blocks;
    blocks += blocks_in_shard(group, ranks.rank());
  }
}

Index Gradients::blocks_in_shard(GroupId group, int rank) const {
  const Layout& layout = sharding_.layout();
  Index blocks = 0;
  layout.for_each_tensor(group, layout.shard(group, rank),
                         [&](const Segment& segment) { blocks += blocks_in(segment); });
  return blocks;
}

Index Gradients::most_blocks() const {
  Index blocks = 0;
  for (GroupId group = 0; group < sharding_.layout().group_count(); ++group)
    blocks += blocks_in_shard(group, ranks_.rank());
  return ranks_.max(blocks, "the others to allocate their memory");
}

void Gradients::begin(GroupId group, const Round& round, Memory gradient_loan) {
  Group& state = groups_[group];
  const Layout& layout = sharding_.layout();
  const Precision precision = sharding_.gradient_precision(group);
  state.gradient = forms_in_sum(round)
                       ? state.sum
                       : Piece{gradient_loan.data, layout.whole(group), bytes_per_element(precision)};
  layout.bind(group, state.gradient.all(), precision, tensors_);
}

void Gradients::ready(GroupId group, const Round& round, Memory message_loan, Memory inbox_loan) {
  Group& state = groups_[group];
  const int me = ranks_.rank();
  if (!message_loan.empty()) {
    const Range whole = state.gradient.range;
    const Piece message{message_loan.data, whole, bytes_per_element(sharding_.precision())};
    if (me < round.active_ranks)
      kernels_.convert(state.gradient.row(whole, Precision::fp32), message.row(whole, sharding_.precision()));
    state.gradient = message;
  }
  state.inbox =
      dense_tensor(inbox_loan.data, sharding_.precision(), ranks_.size() - 1, sharding_.owned(group).size());
  const Index row_bytes = state.inbox.cols * bytes_per_element(sharding_.precision());
  const auto outgoing = [&](int peer) {
    return me < round.active_ranks ? state.gradient.at(sharding_.layout().shard(group, peer)) : Memory{};
  };
  const auto incoming = [&](int peer) {
    return peer < round.active_ranks
               ? inbox_loan.slice(piece_of(inbox_loan.size, row_bytes, peer < me ? peer : peer - 1))
               : Memory{};
  };
  start_exchange(ranks_, state.in_flight, outgoing, incoming);
}

void Gradients::add(GroupId group, const Round& round, Memory sum_loan) {
  Group& state = groups_[group];
  state.in_flight.wait("gradients");
  const Range owned = sharding_.owned(group);
  if (sharding_.sums() == Kept::nothing) state.sum = {sum_loan.data, owned, sizeof(float)};

  const Index me = ranks_.rank();
  const bool active = me < round.active_ranks;
  if (forms_in_sum(round) && !round.last) return;
  const ConstTensor before = state.inbox.slice_rows({0, std::min<Index>(me, round.active_ranks)});
  const ConstTensor own =
      dense_tensor(state.gradient.at(owned).data, sharding_.precision(), active ? 1 : 0, owned.size());
  const ConstTensor after = state.inbox.slice_rows(active ? Range{me, round.active_ranks - 1} : Range{});

  const Vector<float> squares = vector_of<float>(block_squares_.memory());
  Index block = state.first_block;
  sharding_.layout().for_each_tensor(group, owned, [&](const Segment& segment) {
    if (segment.in_group.empty()) return;
    const Range cols{segment.in_group.begin - owned.begin, segment.in_group.end - owned.begin};
    const Range blocks{block, block + blocks_in(segment)};
    kernels_.ordered_sum({.terms = {before.slice_cols(cols), own.slice_cols(cols), after.slice_cols(cols)},
                          .accumulate = round.number > 0,
                          .sum = state.sum.floats(segment.in_group),
                          .block_squares = round.last ? squares.slice(blocks) : Vector<float>{}});
    block = blocks.end;
  });
}

// Shards follow each other in the order of the ranks, so each tensor's blocks are added in their own order.
std::span<const double> Gradients::squared_norms() {
  ops::copy_to_host(vector_of<float>(block_squares_.memory()), my_squares_.data());
  ranks_.all_gather<float>(my_squares_, all_squares_, "the gradient's norm");
  std::ranges::fill(squared_norms_, 0.0);
  const Layout& layout = sharding_.layout();
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const float* square = &all_squares_[rank * blocks_per_rank_];
    for (GroupId group = 0; group < layout.group_count(); ++group) {
      layout.for_each_tensor(group, layout.shard(group, rank), [&](const Segment& segment) {
        for (Index block = 0; block < blocks_in(segment); ++block)
          squared_norms_[segment.parameter] += *square++;
      });
    }
  }
  return squared_norms_;
}

}  // namespace lockstep::zero

#include "model/layers/tensor_parallel.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace lockstep::model {
namespace {

// The gaps between the rows travel too, which saves packing them. Nothing reads them.
Tensor as_one_row(Tensor matrix) {
  return dense_tensor(matrix.data, matrix.precision, 1, (matrix.rows - 1) * matrix.stride + matrix.cols);
}

}  // namespace

Range Partition::of(int rank) const {
  if (std::has_single_bit(static_cast<unsigned>(ranks))) return ops::part_of_sum(width, ranks, rank, grain);
  const auto start = [&](Index of) {
    return std::min(ceil_div(ceil_div(width, grain) * of, ranks) * grain, width);
  };
  return {start(rank), start(rank + 1)};
}

Index grain_of_shares(Index width, int shares) {
  constexpr Index kFewestGrains = 16;
  Index grain = 64;
  while (grain > 1 && width % (grain * shares) != 0 && width < kFewestGrains * grain * shares) grain /= 2;
  return grain;
}

Partition TensorParallel::partition(Index width) const {
  return {width, size_, grain_of_shares(width, parts_)};
}

Share TensorParallel::share(const Partition& columns, Index before) const {
  const Range mine = columns.of(rank_);
  Share share{{before + mine.begin, before + mine.end}, columns.grain};
  for (int part = 0; part < parts_ && cuts_sums(); ++part)
    share.alignment =
        std::gcd(share.alignment, ops::part_of_sum(columns.width, parts_, part, columns.grain).size());
  return share;
}

Partition TensorParallel::partition_heads(const Settings& settings) const {
  const Index together = only_decodes_ ? 1 : settings.heads / settings.kv_heads;
  return {settings.query_width(), size_, together * settings.head_size};
}

Heads TensorParallel::heads(const Settings& settings) const {
  const Index group = settings.heads / settings.kv_heads;
  const Range cols = partition_heads(settings).of(rank_);
  const Range queries{cols.begin / settings.head_size, cols.end / settings.head_size};
  return {queries, {queries.begin / group, ceil_div(queries.end, group)}, group};
}

TensorParallel::TensorParallel(const comm::ProcessGroup& ranks, bool only_decodes, int model_parts)
    : rank_(ranks.rank),
      size_(ranks.ranks()),
      only_decodes_(only_decodes),
      keeps_bits_(model_parts % size_ == 0),
      parts_(keeps_bits_ ? model_parts : size_),
      topology_(ranks.topology) {}

// Rounded up to equal shares, so that it is enough for any shorter message too.
Index TensorParallel::scratch_bytes(Index elements, Precision precision) const {
  if (size_ == 1) return 0;
  return comm::scratch_bytes(topology_, rank_, round_up(elements, Index{64} * size_), precision);
}

void TensorParallel::all_reduce(const Pass& pass, Tensor term, Memory scratch) const {
  if (size_ == 1) return;
  pass.peers->wait(pass.peers->start(comm::Allreduce{as_one_row(term), scratch}), kAwaitedPeers);
}

TensorParallel::Terms TensorParallel::terms(Arena& arena, Index rows, Index cols) const {
  if (size_ == 1 || only_decodes_) return {};
  const Tensor own = arena.tensor(rows, cols, term_precision(arena.shape().precision));
  return {own, arena.bytes(scratch_bytes(rows * own.stride, own.precision))};
}

void TensorParallel::gather_columns(const Pass& pass, const comm::Partition& shares, ConstTensor mine,
                                    Tensor whole, Memory packed) const {
  if (size_ == 1) return;
  if (whole.rows == 1 || packed.empty()) {
    comm::Request last;
    for (Index row = 0; row < whole.rows; ++row) {
      last = pass.peers->start(
          comm::AllGather{mine.slice_rows({row, row + 1}), whole.slice_rows({row, row + 1}), shares});
    }
    pass.peers->wait(last, kAwaitedPeers);
    return pass.peers->finish();
  }

  // One rank's columns after another's, each a dense matrix.
  const Tensor all = dense_tensor(packed.data, whole.precision, 1, whole.rows * whole.cols);
  const auto place = [&shares, rows = whole.rows](int rank) {
    return Range{rows * shares(rank).begin, rows * shares(rank).end};
  };
  const auto matrix_of = [&](int rank) {
    return dense_tensor(all.slice_cols(place(rank)).data, whole.precision, whole.rows, shares(rank).size());
  };
  pass.kernels.convert(mine, matrix_of(rank_));
  pass.peers->wait(pass.peers->start(comm::AllGather{all.slice_cols(place(rank_)), all, place}),
                   kAwaitedPeers);
  for (int rank = 0; rank < size_; ++rank) {
    const Tensor to = whole.slice_cols(shares(rank));
    if (to.data != mine.data) pass.kernels.convert(matrix_of(rank), to);
  }
}

void TensorParallel::gather_rows(const Pass& pass, Tensor matrix) const {
  const Tensor all = as_one_row(matrix);
  const Partition rows{all.cols, size_, matrix.cols};
  gather_columns(pass, rows, all.slice_cols(rows.of(rank_)), all, {});
}

}  // namespace lockstep::model

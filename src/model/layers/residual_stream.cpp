#include "model/layers/residual_stream.hpp"

#include <algorithm>

namespace lockstep::model {
namespace {

// Which tokens a rank has decides the order of a norm's sums, so this must not depend on the topology.
Index count_chunks(const Builder& builder) {
  const Index fewest_for_a_fast_product = builder.layout.target == ops::Target::cpu ? 512 : 1024;
  return std::clamp<Index>(builder.batch.tokens() / fewest_for_a_fast_product, 1,
                           ResidualStream::kMostChunks);
}

// The gaps between the rows travel too, which saves packing them. Nothing reads them.
template <class Byte>
BasicTensor<Byte> as_message(BasicTensor<Byte> matrix, Range rows) {
  const Index elements = rows.size() * matrix.stride;
  return {matrix.slice_rows(rows).data, matrix.precision, 1, elements, elements};
}

}  // namespace

ResidualStream::ResidualStream(const Builder& builder)
    : batch_(builder.batch),
      width_(builder.settings.hidden),
      stride_(Arena(batch_).per_token(width_).stride),
      ranks_(builder.parallel.only_decodes() ? 1 : builder.parallel.size()),
      // In shared memory the cores do the copying themselves, and one long product is faster than several.
      overlaps_(is_divided() && builder.layout.tensor_ranks.topology.nodes() > 1) {
  const int rank = is_divided() ? builder.parallel.rank() : 0;
  const Index count = is_divided() ? count_chunks(builder) : 1;
  Chunk last;
  for (Index number = 0; number < count; ++number) {
    const Range rows = share_of(batch_.tokens(), count, number, ranks_);
    const Range own = share_of(rows.size(), ranks_, rank);
    const Index inbox = is_divided() ? comm::inbox_bytes(builder.layout.tensor_ranks.topology, rank,
                                                         parts_of(rows.size()), batch_.precision)
                                     : 0;
    last = chunks_.emplace_back(Chunk{rows,
                                      {rows.begin + own.begin, rows.begin + own.end},
                                      {last.mine.end, last.mine.end + own.size()},
                                      {last.inbox.end, last.inbox.end + inbox}});
  }
}

BatchShape ResidualStream::batch(const Pass& pass) const {
  return pass.decoding == nullptr ? batch_ : batch_.with_tokens(pass.batch[Field::inputs].size);
}

Tensor ResidualStream::in(const Pass& pass, Memory memory) const {
  Arena arena(batch(pass), memory);
  return memory.empty() ? Tensor{} : take(arena);
}

// A rank without a token still takes memory, or it would take every pass for a recomputation.
Tensor ResidualStream::take(Arena& arena) const {
  if (!is_divided()) return arena.per_token(width_);
  return arena.tensor(std::max<Index>(own_tokens(), 1), width_).slice_rows({0, own_tokens()});
}

Index ResidualStream::bytes() const {
  return measure(batch_, [&](Arena& counter) { take(counter); });
}

ResidualStream::Buffers ResidualStream::buffers(Arena& arena) const {
  if (!is_divided()) return {};
  const Index sums = batch_.precision == Precision::fp32 ? 0 : own_tokens() * stride_ * Index{sizeof(float)};
  return {take(arena), take(arena), arena.bytes(chunks_.back().inbox.end + sums)};
}

void ResidualStream::dropout(const Pass& pass, const ops::Dropout& mask, ConstTensor x, ConstTensor residual,
                             Tensor y) const {
  if (!is_divided()) return pass.kernels.dropout(mask, x, residual, y);
  for (const Chunk& chunk : chunks_) {
    if (chunk.own.empty()) continue;
    ops::Dropout of_chunk = mask;
    of_chunk.first_row += chunk.own.begin;
    pass.kernels.dropout(of_chunk, x.slice_rows(chunk.mine),
                         residual.empty() ? residual : residual.slice_rows(chunk.mine),
                         y.slice_rows(chunk.mine));
  }
}

void ResidualStream::keep_own_rows(const Pass& pass, ConstTensor whole, Tensor mine) const {
  for (const Chunk& chunk : chunks_) {
    if (!chunk.own.empty()) pass.kernels.convert(whole.slice_rows(chunk.own), mine.slice_rows(chunk.mine));
  }
}

comm::Partition ResidualStream::parts_of(Index rows) const {
  return [this, rows](int rank) { return share_of(rows * stride_, ranks_, rank, stride_); };
}

ResidualStream::AllGather ResidualStream::all_gather(const Pass& pass, ConstTensor mine, Tensor spare) const {
  if (!is_divided()) return {*this, pass, mine};
  const Tensor whole = with_own_stride(spare);
  AllGather gather{*this, pass, whole};
  for (std::size_t number = 0; number < chunks_.size(); ++number) {
    const Chunk& chunk = chunks_[number];
    gather.requests[number] = pass.peers->start(comm::AllGather{
        as_message(mine, chunk.mine), as_message(whole, chunk.rows), parts_of(chunk.rows.size())});
  }
  return gather;
}

// Those of 16-bit terms lie behind the inboxes until they are rounded.
Matrix<float> ResidualStream::sums_of(const ReduceScatter& sum) const {
  if (batch_.precision == Precision::fp32) return sum.mine.as<float>();
  return {reinterpret_cast<float*>(sum.inboxes.data + chunks_.back().inbox.end), own_tokens(), width_,
          stride_};
}

void ResidualStream::start(ReduceScatter& sum, Tensor terms, Range chunks) const {
  for (Index number = chunks.begin; number < chunks.end && is_divided(); ++number) {
    const Chunk& chunk = chunks_[number];
    sum.requests[number] = sum.pass.peers->start(
        comm::ReduceScatter{.term = as_message(terms, chunk.rows),
                            .parts = parts_of(chunk.rows.size()),
                            .sum = {sums_of(sum).row(chunk.mine.begin), chunk.mine.size() * stride_},
                            .inbox = sum.inboxes.slice(chunk.inbox)});
  }
}

void ResidualStream::wait(const Pass& pass, const Requests& requests, Range chunks) const {
  for (Index number = chunks.begin; number < chunks.end && is_divided(); ++number)
    pass.peers->wait(requests[number], kAwaitedPeers);
}

Tensor ResidualStream::ReduceScatter::wait() const {
  stream.wait(pass, requests, {0, std::ssize(stream.chunks_)});
  if (stream.is_divided() && mine.precision != Precision::fp32 && !mine.empty()) {
    auto* const sums = reinterpret_cast<std::byte*>(stream.sums_of(*this).data);
    pass.kernels.convert({sums, Precision::fp32, mine.rows, mine.cols, mine.stride}, mine);
  }
  return mine;
}

}  // namespace lockstep::model

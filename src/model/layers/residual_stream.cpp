#include "model/layers/residual_stream.hpp"

#include <algorithm>

namespace lockstep::model {
namespace {

// Which tokens a rank has may decide the order of a norm's sums, so this must not depend on the topology.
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
      rank_(is_divided() ? builder.parallel.rank() : 0),
      grain_(builder.parallel.keeps_bits() ? ops::kNormChunkRows : 1),
      term_precision_(builder.parallel.term_precision(batch_.precision)),
      // In shared memory the cores do the copying themselves, and one long product is faster than several.
      overlaps_(is_divided() && builder.layout.tensor_ranks.topology.nodes() > 1) {
  const Index count = is_divided() ? count_chunks(builder) : 1;
  Chunk last;
  for (Index number = 0; number < count; ++number) {
    const Range rows = share_of(batch_.tokens(), count, number, ranks_ * grain_);
    const Range own = share_of(rows.size(), ranks_, rank_, grain_);
    const Index inbox = is_divided() ? comm::inbox_bytes(builder.layout.tensor_ranks.topology, rank_,
                                                         parts_of(rows.size()), term_precision_)
                                     : 0;
    last = chunks_.emplace_back(Chunk{rows,
                                      {rows.begin + own.begin, rows.begin + own.end},
                                      {last.mine.end, last.mine.end + own.size()},
                                      {last.inbox.end, last.inbox.end + inbox}});
    norm_terms_.push_back({last.mine, {rows.begin / grain_, ceil_div(rows.end, grain_)}});
  }
  // The terms are those that one rank would add, or else one for each rank.
  if (!builder.parallel.keeps_bits()) norm_terms_ = {{{0, own_tokens()}, {0, ranks_}}};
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
  const Index terms =
      term_precision_ == batch_.precision ? 0 : batch_.tokens() * stride_ * Index{sizeof(float)};
  return {take(arena), take(arena), arena.bytes(chunks_.back().inbox.end + sum_bytes() + terms)};
}

// The sums of a 16-bit stream lie behind the inboxes until they are rounded, and then come its terms in fp32.
Index ResidualStream::sum_bytes() const {
  return batch_.precision == Precision::fp32 ? 0 : own_tokens() * stride_ * Index{sizeof(float)};
}

Tensor ResidualStream::terms_in(Tensor spare, Memory inboxes) const {
  if (term_precision_ == batch_.precision) return with_own_stride(spare);
  return {inboxes.data + chunks_.back().inbox.end + sum_bytes(), term_precision_, batch_.tokens(), width_,
          stride_};
}

void ResidualStream::dropout(const Pass& pass, const ops::Dropout& mask, ConstTensor x, ConstTensor residual,
                             Tensor y) const {
  for_own_rows(x.rows, [&](Range mine, Range tokens) {
    ops::Dropout of_rows = mask;
    of_rows.first_row += tokens.begin;
    pass.kernels.dropout(of_rows, x.slice_rows(mine), residual.empty() ? residual : residual.slice_rows(mine),
                         y.slice_rows(mine));
  });
}

void ResidualStream::keep_own_rows(const Pass& pass, ConstTensor whole, Tensor mine) const {
  for_own_rows(whole.rows, [&](Range rows, Range tokens) {
    pass.kernels.convert(whole.slice_rows(tokens), mine.slice_rows(rows));
  });
}

Index ResidualStream::norm_floats() const {
  return ops::layer_norm_scratch(own_tokens(), width_) +
         (is_divided() ? Norm::table_floats(norm_terms_.back().terms.end, width_) : 0);
}

void ResidualStream::norm_backward(const Pass& pass, const Norm& norm, ConstTensor x, ConstTensor d_y,
                                   ConstTensor d_residual, Tensor d_x, Vector<float> scratch) const {
  if (!is_divided() || !norm.is_trained(pass)) return norm.backward(pass, x, d_y, d_residual, d_x, scratch);
  const Tensor table = norm.table_in(scratch, norm_terms_.back().terms.end);
  Requests requests;
  for (Index number = 0; const auto& [mine, terms] : norm_terms_) {
    const Tensor all = table.slice_rows(terms);
    const Range own = share_of(all.rows, ranks_, rank_);
    norm.backward_into(pass, x.slice_rows(mine), d_y.slice_rows(mine),
                       d_residual.empty() ? d_residual : d_residual.slice_rows(mine), d_x.slice_rows(mine),
                       scratch, all.slice_rows(own));
    const auto shares = [elements = all.rows * all.cols, cols = static_cast<int>(all.cols),
                         ranks = ranks_](int rank) { return share_of(elements, ranks, rank, cols); };
    requests[number++] =
        pass.peers->start(comm::AllGather{as_message(all, own), as_message(all, {0, all.rows}), shares});
  }
  wait(pass, requests, {0, std::ssize(norm_terms_)});
  norm.add_up(pass, table);
}

comm::Partition ResidualStream::parts_of(Index rows) const {
  return [this, rows](int rank) { return share_of(rows * stride_, ranks_, rank, grain_ * stride_); };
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

ConstTensor ResidualStream::ReduceScatter::wait_for_sums() const {
  stream.wait(pass, requests, {0, std::ssize(stream.chunks_)});
  if (!stream.is_divided()) return mine;
  return {reinterpret_cast<std::byte*>(stream.sums_of(*this).data), Precision::fp32, mine.rows, mine.cols,
          mine.stride};
}

Tensor ResidualStream::ReduceScatter::wait() const {
  if (const ConstTensor sums = wait_for_sums(); sums.precision != mine.precision && !mine.empty())
    pass.kernels.convert(sums, mine);
  return mine;
}

}  // namespace lockstep::model

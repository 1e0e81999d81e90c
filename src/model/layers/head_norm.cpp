#include "model/layers/head_norm.hpp"

namespace lockstep::model {

HeadNorm::HeadNorm(const Builder& builder, const std::string& name, Index group)
    : batch_(builder.batch),
      parallel_(builder.parallel),
      queries_(parallel_.partition_heads(builder.settings)),
      head_size_(builder.settings.head_size),
      group_(group),
      width_(queries_.width / group),
      is_whole_(builder.settings.qk_norm == QkNorm::whole),
      norm_(builder, name, is_whole_ ? width_ : head_size_) {}

HeadNorm::Buffers HeadNorm::buffers(Arena& arena) const {
  const Index tokens = arena.shape().tokens();
  const Index run = is_whole_ ? width_ : head_size_;
  const auto whole = [&] { return gathers() ? arena.per_token(width_) : Tensor{}; };
  return {arena.floats(ops::layer_norm_scratch(tokens, run, width_ / run) +
                       Norm::table_floats(parallel_.parts(), run)),
          whole(), whole(), whole(),
          arena.bytes(gathers() ? tokens * width_ * bytes_per_element(arena.shape().precision) : 0)};
}

Index HeadNorm::bytes(const BatchShape& batch) const {
  return measure(batch, [&](Arena& counter) { buffers(counter); });
}

Range HeadNorm::held_by(int rank) const {
  const Range cols = queries_.of(rank);
  return {cols.begin / (group_ * head_size_) * head_size_,
          ceil_div(cols.end, group_ * head_size_) * head_size_};
}

void HeadNorm::gather(const Pass& pass, ConstTensor mine, Tensor whole, Memory messages) const {
  const auto sent_by = [this](int rank) {
    return Range{rank == 0 ? 0 : held_by(rank - 1).end, held_by(rank).end};
  };
  const Index sent = sent_by(parallel_.rank()).size();
  parallel_.gather_columns(pass, sent_by, mine.slice_cols({mine.cols - sent, mine.cols}), whole, messages);
}

void HeadNorm::forward(const Pass& pass, ConstTensor x, Tensor y, Memory scratch) const {
  if (!gathers()) return norm_.forward(pass, x, y);
  Arena arena(batch_.with_tokens(x.rows), scratch);
  const Buffers own = buffers(arena);
  gather(pass, x, own.x, own.messages);
  norm_.forward(pass, own.x, own.y);
  pass.kernels.convert(own.y.slice_cols(held_by(parallel_.rank())), y);
}

void HeadNorm::backward(const Pass& pass, ConstTensor x, ConstTensor d_y, Tensor d_x, Memory scratch) const {
  Arena arena(batch_.with_tokens(x.rows), scratch);
  const Buffers own = buffers(arena);
  if (gathers()) {
    gather(pass, x, own.x, own.messages);
    gather(pass, d_y, own.y, own.messages);
    norm_.backward(pass, own.x, own.y, {}, own.d_x, own.floats);
    return pass.kernels.convert(own.d_x.slice_cols(held_by(parallel_.rank())), d_x);
  }
  is_whole_ ? norm_.backward(pass, x, d_y, {}, d_x, own.floats)
            : norm_.backward_of_heads(pass, parallel_, x, d_y, d_x, own.floats);
}

}  // namespace lockstep::model

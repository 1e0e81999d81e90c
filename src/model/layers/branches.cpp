#include "model/layers/branches.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::model {
namespace {

float inner_deviation(const Settings& settings) { return static_cast<float>(settings.init_std); }

// Smaller, so that the residual stream's variance does not grow with the number of branches.
float outer_deviation(const Settings& settings) {
  return static_cast<float>(settings.init_std / std::sqrt(2.0 * settings.layers));
}

// Column-parallel, to the MLP's inner width.
Linear widening(const Builder& builder, const std::string& name) {
  const Settings& settings = builder.settings;
  const TensorParallel& parallel = builder.parallel;
  return {
      builder,
      name,
      settings.hidden,
      settings.ffn_hidden,
      inner_deviation(settings),
      settings.has_mlp_biases(),
      parallel.size() == 1 ? LinearShard{} : LinearShard{.outputs = {parallel.share(settings.ffn_hidden)}}};
}

Range columns_of(Range heads, Index head_size) { return {heads.begin * head_size, heads.end * head_size}; }

LinearShard qkv_outputs(const Settings& settings, const TensorParallel& parallel) {
  if (parallel.size() == 1) return {};
  const Heads heads = parallel.heads(settings);
  const auto after = [&](Index before, Range some) {
    return columns_of({before + some.begin, before + some.end}, settings.head_size);
  };
  return {.outputs = {after(0, heads.queries), after(settings.heads, heads.kv),
                      after(settings.heads + settings.kv_heads, heads.kv)}};
}

LinearShard row_shard(const Partition& inner, Index hidden, const TensorParallel& parallel) {
  if (parallel.size() == 1) return {};
  if (parallel.only_decodes()) return {.outputs = {parallel.share(hidden)}};
  return {.inputs = inner.of(parallel.rank())};
}

// Those of the weights, and two products that each go over half of the sequence on average.
Index multiply_adds_of_attention(const Settings& settings) {
  return 2 * (settings.query_width() + settings.kv_width()) * settings.hidden +
         settings.sequence * settings.query_width();
}

Tensor first_cols(Tensor tensor, Index cols) { return tensor.slice_cols({0, cols}); }

}  // namespace

RowParallelLinear::RowParallelLinear(const Builder& builder, const std::string& name, const Partition& inner,
                                     bool biased)
    : Linear(builder, name, inner.width, builder.settings.hidden, outer_deviation(builder.settings), biased,
             row_shard(inner, builder.settings.hidden, builder.parallel)),
      parallel_(builder.parallel),
      inner_(inner),
      outputs_(parallel_.partition(builder.settings.hidden)) {}

RowParallelLinear::Gathering RowParallelLinear::gathering(Arena& arena) const {
  const BatchShape& shape = arena.shape();
  return {arena.per_token(inner_.width), arena.bytes(shape.tokens() * std::max(inner_.width, outputs_.width) *
                                                     bytes_per_element(shape.precision))};
}

Memory RowParallelLinear::messages(Arena& arena) const {
  return arena.bytes(gathers() ? measure(arena.shape(), [&](Arena& counter) { gathering(counter); })
                               : parallel_.scratch_bytes());
}

// Row-parallel, the product yields one term of y. Dropout is linear, so each rank applies the same mask.
void RowParallelLinear::finish(const Pass& pass, ConstTensor inner, ConstTensor x, const DropoutSite& dropout,
                               Tensor y, Memory messages) const {
  if (gathers()) return finish_by_columns(pass, inner, x, y, messages);
  if (parallel_.is_first()) {
    forward(pass, inner, y, {.residual = x, .dropout = dropout.mask(pass)});
  } else {
    forward_without_bias(pass, inner, y);
    dropout.forward(pass, y);
  }
  parallel_.all_reduce(pass, y, messages);
}

void RowParallelLinear::finish_by_columns(const Pass& pass, ConstTensor inner, ConstTensor x, Tensor y,
                                          Memory messages) const {
  Arena arena({1, y.rows, y.precision}, messages);
  const Gathering room = gathering(arena);
  const Range mine = outputs_.of(parallel_.rank());
  parallel_.gather_columns(pass, inner_, inner, room.inner, room.packed);
  forward(pass, room.inner, y.slice_cols(mine), {.residual = x.slice_cols(mine)});
  parallel_.gather_columns(pass, outputs_, y.slice_cols(mine), y, room.packed);
}

Attention::Attention(const Builder& builder, const std::string& name)
    : parallel_(builder.parallel),
      hidden_(builder.settings.hidden),
      heads_(parallel_.heads(builder.settings)),
      absent_heads_(builder.settings.heads - heads_.queries.size()),
      head_size_(builder.settings.head_size),
      sequence_(builder.settings.sequence),
      multiply_adds_(multiply_adds_of_attention(builder.settings)),
      norm_(builder, name + "_norm"),
      qkv_(builder, name + ".qkv", hidden_, builder.settings.query_width() + 2 * builder.settings.kv_width(),
           inner_deviation(builder.settings), builder.settings.has_qkv_bias(),
           qkv_outputs(builder.settings, parallel_)),
      rotary_(builder.settings),
      out_(builder, name + ".out", parallel_.partition_heads(builder.settings),
           builder.settings.has_attention_out_bias()),
      probability_dropout_(builder, name + ".probabilities", builder.settings.attention_dropout,
                           builder.settings.heads * sequence_),
      dropout_(builder, name, builder.settings.dropout, sequence_) {
  builder.limit_tensor_ranks("model.heads", builder.settings.heads);
  if (parallel_.only_decodes()) {
    builder.limit_tensor_ranks("model.hidden", hidden_);
  } else {
    builder.limit_tensor_ranks("model.kv_heads", builder.settings.kv_heads);
  }
}

// Heads of a size of their own may be wider or narrower than the stream, and each buffer holds both in turn.
Attention::Buffers Attention::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const Index tokens = saved.shape().tokens();
  return {saved.per_token(qkv_width()),
          saved.per_token(query_width()),
          saved.floats(tokens * heads_.queries.size()),
          scratch.per_token(std::max(hidden_, query_width())),
          scratch.per_token(std::max(hidden_, qkv_width())),
          scratch.floats(std::max(ops::layer_norm_scratch(tokens, hidden_),
                                  ops::attention_scratch(tokens, heads_.queries.size(), heads_.kv.size(),
                                                         head_size_, saved.shape().precision))),
          out_.messages(scratch)};
}

template <class TensorType>
ops::Qkv<TensorType> Attention::separate(TensorType qkv) const {
  const Index keys = query_width();
  const Index values = keys + kv_width();
  return {qkv.slice_cols({0, keys}), qkv.slice_cols({keys, values}), qkv.slice_cols({values, qkv_width()})};
}

ops::Attention Attention::attention(const Pass& pass, const Buffers& own) const {
  ops::Dropout dropout = probability_dropout_.mask(pass);
  dropout.first_row += heads_.queries.begin * sequence_;
  return {.in = separate<ConstTensor>(own.qkv),
          .sequence = sequence_,
          .heads = heads_.queries.size(),
          .dropout = dropout,
          .out = own.mixed,
          .log_sum = own.log_sum,
          .first_visible = pass.batch[Field::first_visible],
          .absent_heads = absent_heads_};
}

ops::CachedAttention Attention::cached_attention(const Pass& pass, const Buffers& own, Range kv,
                                                 Range queries) const {
  const Decoding& decoding = *pass.decoding;
  const Precision precision = own.qkv.precision;
  const ops::CacheShape shape{decoding.slot_count, kv.size(), decoding.capacity, head_size_};
  const Index bytes_per_head = 2 * shape.elements() / kv.size() * bytes_per_element(precision);
  const auto [q, k, v] = separate<ConstTensor>(own.qkv);
  const Range query_cols = columns_of(queries, head_size_);
  const Range kv_cols = columns_of(kv, head_size_);
  return {
      .in = {q.slice_cols(query_cols), k.slice_cols(kv_cols), v.slice_cols(kv_cols)},
      .slots = decoding.slots,
      .positions = pass.batch[Field::positions],
      .shape = shape,
      .cache = dense_tensor(decoding.cache.data + kv.begin * bytes_per_head, precision, 2, shape.elements()),
      .out = own.mixed.slice_cols(query_cols)};
}

// The kernel wants groups of one size, so a group of which this rank has only some queries goes alone.
void Attention::attend_to_cache(const Pass& pass, const Buffers& own) const {
  const auto [queries, kv, group] = heads_;
  for (Index first = queries.begin; first < queries.end;) {
    const bool whole_groups = first % group == 0 && first + group <= queries.end;
    const Index end =
        whole_groups ? queries.end / group * group : std::min(round_up(first + 1, group), queries.end);
    pass.kernels.cached_attention(
        cached_attention(pass, own, {first / group - kv.begin, ceil_div(end, group) - kv.begin},
                         {first - queries.begin, end - queries.begin}));
    first = end;
  }
}

void Attention::forward(const Pass& pass, Arenas memory, ConstTensor x, Tensor y) const {
  const Buffers own = buffers(memory);
  const Tensor normed = first_cols(own.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.forward(pass, normed, own.qkv);
  rotary_.forward(pass, queries_and_keys(own.qkv));
  if (pass.decoding != nullptr) {
    attend_to_cache(pass, own);
  } else {
    pass.kernels.attention_forward(attention(pass, own));
  }
  if (!y.empty()) out_.finish(pass, own.mixed, x, dropout_, y, own.messages);
}

void Attention::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const ConstTensor d_out = dropout_.backward(pass, d_y, first_cols(own.wide, hidden_));
  const Tensor d_mixed = first_cols(own.narrow, query_width());
  out_.backward_weights(pass, own.mixed, d_out);
  out_.backward_input(pass, d_out, d_mixed);

  const Tensor d_qkv = first_cols(own.wide, qkv_width());
  pass.kernels.attention_backward(attention(pass, own), d_mixed, separate(d_qkv), own.floats);
  rotary_.backward(pass, queries_and_keys(d_qkv));

  const Tensor normed = first_cols(own.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.backward_weights(pass, normed, d_qkv);
  // With the stream's stride, which all ranks have in common.
  const Tensor d_normed{normed.data, normed.precision, normed.rows, hidden_, d_x.stride};
  qkv_.backward_input(pass, d_qkv, d_normed);
  parallel_.all_reduce(pass, d_normed, own.messages);
  norm_.backward(pass, x, d_normed, d_y, d_x, own.floats);
}

Mlp::Mlp(const Builder& builder, const std::string& name)
    : parallel_(builder.parallel),
      hidden_(builder.settings.hidden),
      ffn_hidden_(parallel_.share(builder.settings.ffn_hidden).size()),
      multiply_adds_((builder.settings.gated() ? 3 : 2) * builder.settings.ffn_hidden * hidden_),
      activation_(builder.settings.activation),
      norm_(builder, name + "_norm"),
      gate_(builder.settings.gated() ? std::optional(widening(builder, name + ".gate")) : std::nullopt),
      up_(widening(builder, name + ".up")),
      down_(builder, name + ".down", parallel_.partition(builder.settings.ffn_hidden),
            builder.settings.has_mlp_biases()),
      dropout_(builder, name, builder.settings.dropout, builder.settings.sequence) {
  builder.limit_tensor_ranks("model.ffn_hidden", builder.settings.ffn_hidden);
}

Mlp::Buffers Mlp::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  return {saved.per_token(ffn_hidden_),
          gate_ ? saved.per_token(ffn_hidden_) : Tensor{},
          scratch.per_token(hidden_),
          scratch.per_token(ffn_hidden_),
          scratch.floats(ops::layer_norm_scratch(saved.shape().tokens(), hidden_)),
          down_.messages(scratch)};
}

void Mlp::forward(const Pass& pass, Arenas memory, ConstTensor x, Tensor y) const {
  const Buffers own = buffers(memory);
  const Tensor normed = own.narrow;
  const Tensor activated = own.wide;
  norm_.forward(pass, x, normed);
  if (gate_) gate_->forward(pass, normed, own.gate);
  if (y.empty()) return up_.forward(pass, normed, own.up);
  up_.forward(pass, normed, own.up, {.activated = activated, .activation = activation_, .gate = own.gate});
  down_.finish(pass, activated, x, dropout_, y, own.messages);
}

void Mlp::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const ConstTensor d_down = dropout_.backward(pass, d_y, own.narrow);
  const Tensor d_up = own.wide;
  down_.backward_input(pass, d_down, d_up,
                       {.activation_backward = own.up, .activation = activation_, .gate = own.gate});
  // That epilogue has overwritten what was saved.
  const ConstTensor activated = own.up;
  const ConstTensor d_gate = own.gate;
  down_.backward_weights(pass, activated, d_down);

  const Tensor normed = own.narrow;
  norm_.forward(pass, x, normed);
  up_.backward_weights(pass, normed, d_up);
  if (gate_) gate_->backward_weights(pass, normed, d_gate);
  const Tensor d_normed = normed;
  up_.backward_input(pass, d_up, d_normed);
  if (gate_) gate_->add_backward_input(pass, d_gate, d_normed);
  parallel_.all_reduce(pass, d_normed, own.messages);
  norm_.backward(pass, x, d_normed, d_y, d_x, own.floats);
}

}  // namespace lockstep::model

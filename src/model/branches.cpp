#include "model/branches.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::model {
namespace {

float inner_deviation(const Settings& settings) { return static_cast<float>(settings.init_std); }

// Smaller, so that the residual stream's variance does not grow with the number of branches.
float outer_deviation(const Settings& settings) {
  return static_cast<float>(settings.init_std / std::sqrt(2.0 * settings.layers));
}

// To the MLP's inner width.
Linear widening(ParameterList& parameters, const std::string& name, const Settings& settings,
                const Split& split) {
  return {parameters,
          name,
          settings.hidden,
          settings.ffn_hidden,
          inner_deviation(settings),
          settings.has_mlp_biases(),
          split.is_whole() ? Cut{} : Cut{.outputs = {split.share(settings.ffn_hidden)}}};
}

Range columns_of(Range heads, Index head_size) { return {heads.begin * head_size, heads.end * head_size}; }

Cut qkv_outputs(const Settings& settings, const Split& split) {
  if (split.is_whole()) return {};
  const Heads heads = split.heads(settings);
  const auto after = [&](Index before, Range some) {
    return columns_of({before + some.begin, before + some.end}, settings.head_size);
  };
  return {.outputs = {after(0, heads.queries), after(settings.heads, heads.kv),
                      after(settings.heads + settings.kv_heads, heads.kv)}};
}

Cut end_cut(const Shares& inner, Index hidden, const Split& split) {
  if (split.is_whole()) return {};
  return split.only_decodes ? Cut{.outputs = {split.share(hidden)}}
                            : Cut{.inputs = inner.of(split.line.rank)};
}

Tensor first_cols(Tensor tensor, Index cols) { return tensor.slice_cols({0, cols}); }

}  // namespace

BranchEnd::BranchEnd(ParameterList& parameters, const std::string& name, const Shares& inner, bool biased,
                     const Settings& settings, const Split& split, const Exchange& exchange)
    : Linear(parameters, name, inner.width, settings.hidden, outer_deviation(settings), biased,
             end_cut(inner, settings.hidden, split)),
      exchange_(exchange),
      inner_(inner),
      outputs_(split.shares(settings.hidden)),
      is_cut_by_outputs_(split.only_decodes && !split.is_whole()) {}

BranchEnd::Gathering BranchEnd::gathering(Arena& arena) const {
  const BatchShape& shape = arena.shape();
  return {arena.per_token(inner_.width), arena.bytes(shape.tokens() * std::max(inner_.width, outputs_.width) *
                                                     bytes_per_element(shape.precision))};
}

Memory BranchEnd::messages(Arena& arena) const {
  return arena.bytes(is_cut_by_outputs_ ? measure(arena.shape(), [&](Arena& counter) { gathering(counter); })
                                        : exchange_.scratch_bytes());
}

// Cut by its inputs, the product yields one term of y. Dropout is linear, so each part applies the same mask.
void BranchEnd::finish(const Pass& pass, ConstTensor inner, ConstTensor x, const DropoutSite& dropout,
                       Tensor y, Memory messages) const {
  if (is_cut_by_outputs_) return finish_by_outputs(pass, inner, x, y, messages);
  if (exchange_.is_first()) {
    forward(pass, inner, y, {.residual = x, .dropout = dropout.mask(pass)});
  } else {
    forward_without_bias(pass, inner, y);
    dropout.forward(pass, y);
  }
  exchange_.add_up(pass, y, messages);
}

void BranchEnd::finish_by_outputs(const Pass& pass, ConstTensor inner, ConstTensor x, Tensor y,
                                  Memory messages) const {
  Arena arena({1, y.rows, y.precision}, messages);
  const Gathering room = gathering(arena);
  const Range mine = outputs_.of(exchange_.part());
  exchange_.gather_columns(pass, inner_, inner, room.inner, room.packed);
  forward(pass, room.inner, y.slice_cols(mine), {.residual = x.slice_cols(mine)});
  exchange_.gather_columns(pass, outputs_, y.slice_cols(mine), y, room.packed);
}

AttentionBranch::AttentionBranch(ParameterList& parameters, const std::string& layer,
                                 const Settings& settings, const Split& split, const Exchange& exchange,
                                 RandomKey dropout_key)
    : hidden_(settings.hidden),
      heads_(split.heads(settings)),
      absent_heads_(settings.heads - heads_.queries.size()),
      head_size_(settings.head_size),
      sequence_(settings.sequence),
      exchange_(exchange),
      norm_(parameters, layer + ".attention_norm", settings),
      qkv_(parameters, layer + ".attention.qkv", hidden_, settings.query_width() + 2 * settings.kv_width(),
           inner_deviation(settings), settings.has_qkv_bias(), qkv_outputs(settings, split)),
      rotary_(settings),
      out_(parameters, layer + ".attention.out", split.head_shares(settings),
           settings.has_attention_out_bias(), settings, split, exchange),
      probability_dropout_(dropout_key, layer + ".attention.probabilities", settings.attention_dropout,
                           settings.heads * sequence_),
      dropout_(dropout_key, layer + ".attention", settings.dropout, sequence_) {}

AttentionBranch::Saved AttentionBranch::saved(Arena& arena) const {
  return {arena.per_token(qkv_width()), arena.per_token(query_width()),
          arena.floats(arena.shape().tokens() * heads_.queries.size())};
}

// Heads of a size of their own may be wider or narrower than the stream, and each buffer holds both in turn.
BranchScratch AttentionBranch::scratch(Arena& arena) const {
  const Index tokens = arena.shape().tokens();
  return {arena.per_token(std::max(hidden_, query_width())), arena.per_token(std::max(hidden_, qkv_width())),
          arena.floats(std::max(ops::layer_norm_scratch(tokens, hidden_),
                                ops::attention_scratch(tokens, heads_.queries.size(), heads_.kv.size(),
                                                       head_size_, arena.shape().precision))),
          out_.messages(arena)};
}

template <class TensorType>
ops::Qkv<TensorType> AttentionBranch::separate(TensorType qkv) const {
  const Index keys = query_width();
  const Index values = keys + kv_width();
  return {qkv.slice_cols({0, keys}), qkv.slice_cols({keys, values}), qkv.slice_cols({values, qkv_width()})};
}

ops::Attention AttentionBranch::attention(const Pass& pass, const Saved& saved) const {
  ops::Dropout dropout = probability_dropout_.mask(pass);
  dropout.first_row += heads_.queries.begin * sequence_;
  return {.in = separate<ConstTensor>(saved.qkv),
          .sequence = sequence_,
          .heads = heads_.queries.size(),
          .dropout = dropout,
          .out = saved.mixed,
          .log_sum = saved.log_sum,
          .first_visible = pass.batch.first_visible,
          .absent_heads = absent_heads_};
}

ops::CachedAttention AttentionBranch::cached_attention(const Pass& pass, const Saved& saved, Range kv,
                                                       Range queries) const {
  const Decoding& decoding = *pass.decoding;
  const Precision precision = saved.qkv.precision;
  const ops::CacheShape shape{decoding.slot_count, kv.size(), decoding.capacity, head_size_};
  const Index bytes_per_head = 2 * shape.elements() / kv.size() * bytes_per_element(precision);
  const auto [q, k, v] = separate<ConstTensor>(saved.qkv);
  const Range query_cols = columns_of(queries, head_size_);
  const Range kv_cols = columns_of(kv, head_size_);
  return {
      .in = {q.slice_cols(query_cols), k.slice_cols(kv_cols), v.slice_cols(kv_cols)},
      .slots = decoding.slots,
      .positions = pass.batch.positions,
      .shape = shape,
      .cache = dense_tensor(decoding.cache.data + kv.begin * bytes_per_head, precision, 2, shape.elements()),
      .out = saved.mixed.slice_cols(query_cols)};
}

// The kernel wants groups of one size, so a group of which this part has only some queries goes alone.
void AttentionBranch::attend_to_cache(const Pass& pass, const Saved& saved) const {
  const auto [queries, kv, group] = heads_;
  for (Index first = queries.begin; first < queries.end;) {
    const bool whole_groups = first % group == 0 && first + group <= queries.end;
    const Index end =
        whole_groups ? queries.end / group * group : std::min(round_up(first + 1, group), queries.end);
    pass.kernels.cached_attention(
        cached_attention(pass, saved, {first / group - kv.begin, ceil_div(end, group) - kv.begin},
                         {first - queries.begin, end - queries.begin}));
    first = end;
  }
}

void AttentionBranch::forward(const Pass& pass, ConstTensor x, const Saved& saved,
                              const BranchScratch& scratch, Tensor y) const {
  const Tensor normed = first_cols(scratch.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.forward(pass, normed, saved.qkv);
  rotary_.forward(pass, queries_and_keys(saved.qkv));
  if (pass.decoding != nullptr) {
    attend_to_cache(pass, saved);
  } else {
    pass.kernels.attention_forward(attention(pass, saved));
  }
  out_.finish(pass, saved.mixed, x, dropout_, y, scratch.messages);
}

void AttentionBranch::backward(const Pass& pass, ConstTensor x, const Saved& saved,
                               const BranchScratch& scratch, ConstTensor d_y, Tensor d_x) const {
  const ConstTensor d_out = dropout_.backward(pass, d_y, first_cols(scratch.wide, hidden_));
  const Tensor d_mixed = first_cols(scratch.narrow, query_width());
  out_.backward_weights(pass, saved.mixed, d_out);
  out_.backward_input(pass, d_out, d_mixed);

  const Tensor d_qkv = first_cols(scratch.wide, qkv_width());
  pass.kernels.attention_backward(attention(pass, saved), d_mixed, separate(d_qkv), scratch.floats);
  rotary_.backward(pass, queries_and_keys(d_qkv));

  const Tensor normed = first_cols(scratch.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.backward_weights(pass, normed, d_qkv);
  // With the stream's stride, which all parts have in common.
  const Tensor d_normed{normed.data, normed.precision, normed.rows, hidden_, d_x.stride};
  qkv_.backward_input(pass, d_qkv, d_normed);
  exchange_.add_up(pass, d_normed, scratch.messages);
  norm_.backward(pass, x, d_normed, d_y, d_x, scratch.floats);
}

MlpBranch::MlpBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
                     const Split& split, const Exchange& exchange, RandomKey dropout_key)
    : hidden_(settings.hidden),
      ffn_hidden_(split.share(settings.ffn_hidden).size()),
      activation_(settings.activation),
      exchange_(exchange),
      norm_(parameters, layer + ".mlp_norm", settings),
      gate_(settings.gated() ? std::optional(widening(parameters, layer + ".mlp.gate", settings, split))
                             : std::nullopt),
      up_(widening(parameters, layer + ".mlp.up", settings, split)),
      down_(parameters, layer + ".mlp.down", split.shares(settings.ffn_hidden), settings.has_mlp_biases(),
            settings, split, exchange),
      dropout_(dropout_key, layer + ".mlp", settings.dropout, settings.sequence) {}

MlpBranch::Saved MlpBranch::saved(Arena& arena) const {
  return {arena.per_token(ffn_hidden_), gate_ ? arena.per_token(ffn_hidden_) : Tensor{}};
}

BranchScratch MlpBranch::scratch(Arena& arena) const {
  return {arena.per_token(hidden_), arena.per_token(ffn_hidden_),
          arena.floats(ops::layer_norm_scratch(arena.shape().tokens(), hidden_)), down_.messages(arena)};
}

void MlpBranch::forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                        Tensor y) const {
  const Tensor normed = scratch.narrow;
  const Tensor activated = scratch.wide;
  norm_.forward(pass, x, normed);
  if (gate_) gate_->forward(pass, normed, saved.gate);
  if (y.empty()) return up_.forward(pass, normed, saved.up);
  up_.forward(pass, normed, saved.up,
              {.activated = activated, .activation = activation_, .gate = saved.gate});
  down_.finish(pass, activated, x, dropout_, y, scratch.messages);
}

void MlpBranch::backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                         ConstTensor d_y, Tensor d_x) const {
  const ConstTensor d_down = dropout_.backward(pass, d_y, scratch.narrow);
  const Tensor d_up = scratch.wide;
  down_.backward_input(pass, d_down, d_up,
                       {.activation_backward = saved.up, .activation = activation_, .gate = saved.gate});
  // That epilogue has overwritten what was saved.
  const ConstTensor activated = saved.up;
  const ConstTensor d_gate = saved.gate;
  down_.backward_weights(pass, activated, d_down);

  const Tensor normed = scratch.narrow;
  norm_.forward(pass, x, normed);
  up_.backward_weights(pass, normed, d_up);
  if (gate_) gate_->backward_weights(pass, normed, d_gate);
  const Tensor d_normed = normed;
  up_.backward_input(pass, d_up, d_normed);
  if (gate_) gate_->add_backward_input(pass, d_gate, d_normed);
  exchange_.add_up(pass, d_normed, scratch.messages);
  norm_.backward(pass, x, d_normed, d_y, d_x, scratch.floats);
}

}  // namespace lockstep::model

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
Linear widening(ParameterList& parameters, const std::string& name, const Settings& settings) {
  return {parameters,
          name,
          settings.hidden,
          settings.ffn_hidden,
          inner_deviation(settings),
          settings.has_mlp_biases()};
}

Tensor first_cols(Tensor tensor, Index cols) { return tensor.slice_cols({0, cols}); }

}  // namespace

AttentionBranch::AttentionBranch(ParameterList& parameters, const std::string& layer,
                                 const Settings& settings, RandomKey dropout_key)
    : hidden_(settings.hidden),
      heads_(settings.heads),
      kv_heads_(settings.kv_heads),
      head_size_(settings.head_size),
      sequence_(settings.sequence),
      norm_(parameters, layer + ".attention_norm", settings),
      qkv_(parameters, layer + ".attention.qkv", hidden_, qkv_width(), inner_deviation(settings),
           settings.has_qkv_bias()),
      rotary_(settings),
      out_(parameters, layer + ".attention.out", query_width(), hidden_, outer_deviation(settings),
           settings.has_attention_out_bias()),
      probability_dropout_(dropout_key, layer + ".attention.probabilities", settings.attention_dropout,
                           heads_ * sequence_),
      dropout_(dropout_key, layer + ".attention", settings.dropout, sequence_) {}

AttentionBranch::Saved AttentionBranch::saved(Carver& carver) const {
  return {carver.per_token(qkv_width()), carver.per_token(query_width()),
          carver.floats(carver.shape().tokens() * heads_)};
}

// Heads of a size of their own may be wider or narrower than the stream, and each buffer holds both in turn.
BranchScratch AttentionBranch::scratch(Carver& carver) const {
  const Index tokens = carver.shape().tokens();
  return {carver.per_token(std::max(hidden_, query_width())),
          carver.per_token(std::max(hidden_, qkv_width())),
          carver.floats(std::max(
              ops::layer_norm_scratch(tokens, hidden_),
              ops::attention_scratch(tokens, heads_, kv_heads_, head_size_, carver.shape().precision)))};
}

template <class TensorType>
ops::Qkv<TensorType> AttentionBranch::split(TensorType qkv) const {
  const Index keys = query_width();
  const Index values = keys + kv_width();
  return {qkv.slice_cols({0, keys}), qkv.slice_cols({keys, values}), qkv.slice_cols({values, qkv_width()})};
}

ops::Attention AttentionBranch::attention(const Pass& pass, const Saved& saved) const {
  return {.in = split<ConstTensor>(saved.qkv),
          .sequence = sequence_,
          .heads = heads_,
          .dropout = probability_dropout_.mask(pass),
          .out = saved.mixed,
          .log_sum = saved.log_sum,
          .first_visible = pass.batch.first_visible};
}

ops::CachedAttention AttentionBranch::cached_attention(const Pass& pass, const Saved& saved) const {
  const Decoding& decoding = *pass.decoding;
  const ops::CacheShape shape{decoding.slot_count, kv_heads_, decoding.capacity, head_size_};
  return {.in = split<ConstTensor>(saved.qkv),
          .slots = decoding.slots,
          .positions = pass.batch.positions,
          .shape = shape,
          .cache = dense_tensor(decoding.cache.data, saved.qkv.precision, 2, shape.elements()),
          .out = saved.mixed};
}

void AttentionBranch::forward(const Pass& pass, ConstTensor x, const Saved& saved,
                              const BranchScratch& scratch, Tensor y) const {
  const Tensor normed = first_cols(scratch.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.forward(pass, normed, saved.qkv);
  rotary_.forward(pass, queries_and_keys(saved.qkv));
  if (pass.decoding != nullptr) {
    pass.kernels.cached_attention(cached_attention(pass, saved));
  } else {
    pass.kernels.attention_forward(attention(pass, saved));
  }
  out_.forward(pass, saved.mixed, y, {.residual = x, .dropout = dropout_.mask(pass)});
}

void AttentionBranch::backward(const Pass& pass, ConstTensor x, const Saved& saved,
                               const BranchScratch& scratch, ConstTensor d_y, Tensor d_x) const {
  const ConstTensor d_out = dropout_.backward(pass, d_y, first_cols(scratch.wide, hidden_));
  const Tensor d_mixed = first_cols(scratch.narrow, query_width());
  out_.backward_weights(pass, saved.mixed, d_out);
  out_.backward_input(pass, d_out, d_mixed);

  const Tensor d_qkv = first_cols(scratch.wide, qkv_width());
  pass.kernels.attention_backward(attention(pass, saved), d_mixed, split(d_qkv), scratch.floats);
  rotary_.backward(pass, queries_and_keys(d_qkv));

  const Tensor normed = first_cols(scratch.narrow, hidden_);
  norm_.forward(pass, x, normed);
  qkv_.backward_weights(pass, normed, d_qkv);
  const Tensor d_normed = normed;
  qkv_.backward_input(pass, d_qkv, d_normed);
  norm_.backward(pass, x, d_normed, d_y, d_x, scratch.floats);
}

MlpBranch::MlpBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
                     RandomKey dropout_key)
    : hidden_(settings.hidden),
      ffn_hidden_(settings.ffn_hidden),
      activation_(settings.activation),
      norm_(parameters, layer + ".mlp_norm", settings),
      gate_(settings.gated() ? std::optional(widening(parameters, layer + ".mlp.gate", settings))
                             : std::nullopt),
      up_(widening(parameters, layer + ".mlp.up", settings)),
      down_(parameters, layer + ".mlp.down", ffn_hidden_, hidden_, outer_deviation(settings),
            settings.has_mlp_biases()),
      dropout_(dropout_key, layer + ".mlp", settings.dropout, settings.sequence) {}

MlpBranch::Saved MlpBranch::saved(Carver& carver) const {
  return {carver.per_token(ffn_hidden_), gate_ ? carver.per_token(ffn_hidden_) : Tensor{}};
}

BranchScratch MlpBranch::scratch(Carver& carver) const {
  return {carver.per_token(hidden_), carver.per_token(ffn_hidden_),
          carver.floats(ops::layer_norm_scratch(carver.shape().tokens(), hidden_))};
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
  down_.forward(pass, activated, y, {.residual = x, .dropout = dropout_.mask(pass)});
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
  norm_.backward(pass, x, d_normed, d_y, d_x, scratch.floats);
}

}  // namespace lockstep::model

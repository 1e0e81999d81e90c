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

template <class TensorType>
ops::Qkv<TensorType> split_in_three(TensorType qkv) {
  const auto third = [&](Index part) { return qkv.slice_cols(share_of(qkv.cols, 3, part)); };
  return {third(0), third(1), third(2)};
}

// From the gradient of the branch's first product back to its input.
void backward_through_norm(const Pass& pass, const Norm& norm, const Linear& first, ConstTensor x,
                           const BranchScratch& scratch, ConstTensor d_y, Tensor d_x) {
  norm.forward(pass, x, scratch.narrow);
  first.backward_weights(pass, scratch.narrow, scratch.wide);
  first.backward_input(pass, scratch.wide, scratch.narrow);
  norm.backward(pass, x, scratch.narrow, d_y, d_x, scratch.floats);
}

}  // namespace

AttentionBranch::AttentionBranch(ParameterList& parameters, const std::string& layer,
                                 const Settings& settings, RandomKey dropout_key)
    : hidden_(settings.hidden),
      heads_(settings.heads),
      sequence_(settings.sequence),
      norm_(parameters, layer + ".attention_norm", hidden_, settings.norm_epsilon),
      qkv_(parameters, layer + ".attention.qkv", hidden_, 3 * hidden_, inner_deviation(settings)),
      out_(parameters, layer + ".attention.out", hidden_, hidden_, outer_deviation(settings)),
      probability_dropout_(dropout_key, layer + ".attention.probabilities", settings.attention_dropout,
                           heads_ * sequence_),
      dropout_(dropout_key, layer + ".attention", settings.dropout, sequence_) {}

AttentionBranch::Saved AttentionBranch::saved(Carver& carver) const {
  return {carver.per_token(3 * hidden_), carver.per_token(hidden_),
          carver.floats(carver.shape().tokens() * heads_)};
}

BranchScratch AttentionBranch::scratch(Carver& carver) const {
  const Index tokens = carver.shape().tokens();
  return {carver.per_token(hidden_), carver.per_token(3 * hidden_),
          carver.floats(std::max(ops::layer_norm_scratch(tokens, hidden_), tokens * heads_))};
}

ops::Attention AttentionBranch::attention(const Pass& pass, const Saved& saved) const {
  return {split_in_three<ConstTensor>(saved.qkv), sequence_,   heads_,
          probability_dropout_.mask(pass),        saved.mixed, saved.log_sum};
}

void AttentionBranch::forward(const Pass& pass, ConstTensor x, const Saved& saved,
                              const BranchScratch& scratch, Tensor y) const {
  norm_.forward(pass, x, scratch.narrow);
  qkv_.forward(pass, scratch.narrow, saved.qkv);
  pass.kernels.attention_forward(attention(pass, saved));
  out_.forward(pass, saved.mixed, y, {.residual = x, .dropout = dropout_.mask(pass)});
}

void AttentionBranch::backward(const Pass& pass, ConstTensor x, const Saved& saved,
                               const BranchScratch& scratch, ConstTensor d_y, Tensor d_x) const {
  const ConstTensor d_out = dropout_.backward(pass, d_y, scratch.wide.slice_cols({0, hidden_}));
  out_.backward_weights(pass, saved.mixed, d_out);
  out_.backward_input(pass, d_out, scratch.narrow);
  pass.kernels.attention_backward(attention(pass, saved), scratch.narrow, split_in_three(scratch.wide),
                                  scratch.floats.slice({0, saved.log_sum.size}));
  backward_through_norm(pass, norm_, qkv_, x, scratch, d_y, d_x);
}

MlpBranch::MlpBranch(ParameterList& parameters, const std::string& layer, const Settings& settings,
                     RandomKey dropout_key)
    : hidden_(settings.hidden),
      ffn_hidden_(settings.ffn_hidden),
      norm_(parameters, layer + ".mlp_norm", hidden_, settings.norm_epsilon),
      up_(parameters, layer + ".mlp.up", hidden_, ffn_hidden_, inner_deviation(settings)),
      down_(parameters, layer + ".mlp.down", ffn_hidden_, hidden_, outer_deviation(settings)),
      dropout_(dropout_key, layer + ".mlp", settings.dropout, settings.sequence) {}

MlpBranch::Saved MlpBranch::saved(Carver& carver) const { return {carver.per_token(ffn_hidden_)}; }

BranchScratch MlpBranch::scratch(Carver& carver) const {
  return {carver.per_token(hidden_), carver.per_token(ffn_hidden_),
          carver.floats(ops::layer_norm_scratch(carver.shape().tokens(), hidden_))};
}

void MlpBranch::forward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                        Tensor y) const {
  norm_.forward(pass, x, scratch.narrow);
  if (y.empty()) return up_.forward(pass, scratch.narrow, saved.up);
  up_.forward(pass, scratch.narrow, saved.up, {.gelu = scratch.wide});
  down_.forward(pass, scratch.wide, y, {.residual = x, .dropout = dropout_.mask(pass)});
}

void MlpBranch::backward(const Pass& pass, ConstTensor x, const Saved& saved, const BranchScratch& scratch,
                         ConstTensor d_y, Tensor d_x) const {
  const ConstTensor d_down = dropout_.backward(pass, d_y, scratch.narrow);
  down_.backward_input(pass, d_down, scratch.wide, {.gelu_backward = saved.up});
  down_.backward_weights(pass, /*now after GELU*/ saved.up, d_down);
  backward_through_norm(pass, norm_, up_, x, scratch, d_y, d_x);
}

}  // namespace lockstep::model

#pragma once

#include "ops/kernels.hpp"

namespace lockstep::portable {

// Kokkos kernels that run on Serial, OpenMP and CUDA.
class Kernels : public ops::Kernels {
 public:
  void matmul(const ops::Product& product) const override;
  void route(const ops::Routing& routing, std::int32_t* counts_on_host) const override;
  void route_backward(const ops::Routing& routing, const ops::RoutingGradient& d) const override;
  void combine_forward(const ops::Dispatch& dispatch, ConstTensor rows, Tensor y) const override;
  void combine_backward(const ops::Dispatch& dispatch, ConstTensor d_y, Tensor rows,
                        Matrix<float> d_log_weights) const override;
  void layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const override;
  void layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                           const ops::LayerNormGradients& d, Vector<float> scratch) const override;
  void rotate(const ops::Rotation& rotation, const ops::Places& places, bool backwards,
              Tensor x) const override;
  void cached_attention(const ops::CachedAttention& attention) const override;
  void attention_forward(const ops::Attention& attention) const override;
  void attention_backward(const ops::Attention& attention, ConstTensor d_out, const ops::Qkv<Tensor>& d,
                          Vector<float> scratch) const override;
  void add_sinks(const ops::Attention& attention, ConstTensor sinks) const override;
  void sinks_backward(const ops::Attention& attention, ConstTensor sinks, ConstTensor d_out, Tensor d_sinks,
                      Vector<float> scratch) const override;
  void short_convolution_forward(const ops::ShortConvolution& layer, Tensor y) const override;
  void short_convolution_backward(const ops::ShortConvolution& layer, Tensor d_y, Tensor d_x,
                                  Tensor d_weights, Vector<float> scratch) const override;
  void delta_rule_forward(const ops::DeltaRule& rule) const override;
  void delta_rule_backward(const ops::DeltaRule& rule, ConstTensor d_out, const ops::DeltaInputs<Tensor>& d,
                           Vector<float> scratch) const override;
  void cached_short_convolution(const ops::ShortConvolution& layer, const ops::Continuation& next,
                                Tensor y) const override;
  void cached_delta_rule(const ops::DeltaRule& rule, const ops::Continuation& next) const override;
  void gate_forward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor y) const override;
  void gate_backward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor d, Tensor d_gate) const override;
  void embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const override;
  void embed_backward(const ops::Lookup& lookup, ConstTensor d_x, Tensor d_table,
                      bool accumulate) const override;
  void gather_patches(const ops::Convolution& layer, ConstTensor x, Tensor patches) const override;
  void fold_patches(const ops::Convolution& layer, ConstTensor d_patches, Tensor d_x) const override;
  void pool_forward(const ops::Convolution& layer, ConstTensor sums, ConstTensor bias, Tensor y,
                    ops::Winners winners) const override;
  void pool_backward(const ops::Convolution& layer, ConstTensor d_y, ops::Winners winners, Tensor d_sums,
                     Tensor d_bias) const override;
  void rectify(ConstTensor z, ConstTensor x, Tensor y) const override;
  void mark_hits(ConstTensor logits, ops::TokenIds targets, Vector<float> hits) const override;
  void dropout(const ops::Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void cross_entropy(Tensor logits, ops::SumParts parts, ops::TokenIds targets, float scale,
                     Vector<float> losses) const override;
  void summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const override;
  void finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> of_all_parts,
                            float scale, Vector<float> losses) const override;
  void compare_replies(const ops::Preferences& pairs) const override;
  void scale_rows(Vector<const float> factors, Tensor x) const override;
  void convert(ConstTensor from, Tensor to) const override;
  void ordered_sum(const ops::OrderedSum& sum) const override;
  void add_rounded(const ops::RoundedSum& sum) const override;
  void add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const override;
  void survey_bounds(const ops::Bounds& bounds, Vector<ops::Survey> surveys) const override;
  void revise_grids(const ops::Bounds& bounds, const ops::Revision& revision) const override;
  void update(const ops::Update& update) const override;
  void measure_update(const ops::Update& update, const ops::UpdateSquares& squares) const override;
  void advance_momentum(const ops::Momentum& momentum) const override;
  void normalise(ConstTensor x, float norm, float least, Tensor y, Vector<float> scratch) const override;
  void transpose(ConstTensor from, Tensor to) const override;
  void fill_normal(RandomKey key, Index first, float mean, float deviation,
                   Vector<float> values) const override;
};

}  // namespace lockstep::portable

#pragma once

#include <algorithm>

#include "host/simd/tile.hpp"
#include "host/workers.hpp"
#include "portable/kernels.hpp"

namespace lockstep::host::HWY_NAMESPACE {

// Each thread's memory for packed factors, sums that wait to be rounded, and attention's tiles.
constexpr Index kScratchFloats = Index{31} << 16;

// One of the nearly equal parts of a product, each of which one thread computes.
struct Part {
  Index number, count;
};

// The ops that take a CPU's time, in one instruction set's vectors.
class Kernels : public portable::Kernels {
 public:
  Kernels(const Multiplier& bf16, const Multiplier* integers) : bf16_(bf16), integers_(integers) {}

  void set_progress_hook(ops::ProgressHook* hook) const override { workers_.set_progress_hook(hook); }

  void matmul(const ops::Product& product) const override;
  void grouped_matmul(Index count, const std::function<ops::Product(Index)>& product) const override;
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
  void dropout(const ops::Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void cross_entropy(Tensor logits, ops::SumParts parts, ops::TokenIds targets, float scale,
                     Vector<float> losses) const override;
  void summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const override;
  void finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> of_all_parts,
                            float scale, Vector<float> losses) const override;
  void convert(ConstTensor from, Tensor to) const override;
  void ordered_sum(const ops::OrderedSum& sum) const override;
  void add_rounded(const ops::RoundedSum& sum) const override;
  void add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const override;
  void update(const ops::Update& update) const override;
  void measure_update(const ops::Update& update, const ops::UpdateSquares& squares) const override;

 private:
  // The others are left to the portable kernel.
  static bool is_tuned(const ops::Product& product);
  void multiply_part(const ops::Product& product, Part part, Worker& worker) const;

  const Multiplier& multiplier_for(ConstTensor a, ConstTensor b) const {
    const bool suits_bf16 = b.precision == Precision::bf16 || is_quantised(b.precision);
    return a.precision == Precision::bf16 && suits_bf16 ? bf16_ : kFloatMultiplier;
  }

  const Multiplier& multiplier_for(const ops::Product& product) const {
    const Precision type = product.a.matrix.precision;
    const bool has_one_type = type == product.b.matrix.precision &&
                              std::ranges::all_of(product.more, [&](const ops::ProductTerm& term) {
                                return term.b.matrix.precision == type;
                              });
    const bool rounds = product.may_round && integers_ != nullptr && type != Precision::fp32 && has_one_type;
    return rounds ? *integers_ : multiplier_for(product.a.matrix, product.b.matrix);
  }

  Multiplier bf16_;
  const Multiplier* integers_;
  mutable Workers workers_{kScratchFloats};
};

}  // namespace lockstep::host::HWY_NAMESPACE

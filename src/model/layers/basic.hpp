#pragma once

#include <optional>
#include <string>

#include "model/layers/adapter.hpp"

// The smallest parts of a model. Each declares its parameters when it is made, and owns no memory.
namespace lockstep::model {

// Empty for a parameter that this model does not have.
inline Tensor if_present(std::span<const Tensor> tensors, std::optional<ParameterId> id) {
  return id ? tensors[*id] : Tensor{};
}

// A tensor whose rows each act on one channel or head, so that no optimizer takes it for a matrix. This rank
// holds the shard's outputs.
ParameterId add_elementwise(const Builder& builder, const std::string& name, const std::vector<Index>& shape,
                            Initial initial, const LinearShard& shard);

// y = x weight^T + bias, and an adapter's term if lora.targets names it.
//   x: [tokens, in]    weight: [out, in]    y: [tokens, out]
class Linear {
 public:
  Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation, bool biased,
         const LinearShard& shard = {});
  // Says that it is several maps with that many outputs each, fused for speed.
  void stack(const Builder& builder, std::vector<Index> heights) const;

  // Given `rows`, these touch only those of their operands and their epilogue's.
  using Rows = std::optional<Range>;
  void forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue = {},
               Rows rows = {}) const;
  void forward_without_bias(const Pass& pass, ConstTensor x, Tensor y, Rows rows) const;
  void backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, const ops::Epilogue& epilogue = {},
                      Rows rows = {}) const;
  void add_backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, Rows rows = {}) const;

  void backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const;

  // Those passes in two steps, for a caller that groups the products of several layers without an adapter.
  bool has_adapter() const { return adapter_.has_value(); }
  ops::Product forward_product(const Pass& pass, ConstTensor x, Tensor y, bool adds_bias,
                               const ops::Epilogue& epilogue, Rows rows) const;
  ops::Product input_product(const Pass& pass, ConstTensor d_y, Tensor d_x, bool accumulate,
                             const ops::Epilogue& epilogue, Rows rows) const;
  ops::Product weight_product(const Pass& pass, ConstTensor x, ConstTensor d_y) const;
  // The adapter's dropout takes the product's rows for the tokens from the first of `rows` on.
  void multiply(const Pass& pass, const ops::Product& product, Rows rows = {}) const;

 private:
  ParameterId weight_;
  std::optional<ParameterId> bias_;
  std::optional<Adapter> adapter_;
};

// A layer norm or an RMS norm, over the residual stream, or else over each run of `width` columns.
class Norm {
 public:
  Norm(const Builder& builder, const std::string& name) : Norm(builder, name, builder.settings.hidden) {}
  Norm(const Builder& builder, const std::string& name, Index width);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  // d_x = d_residual, which may be empty, + the gradient through the norm. d_x is not d_y.
  void backward(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                Vector<float> scratch) const;
  // For one that sees only this tensor rank's tokens, or only its heads.
  void mark_gradients_partial(const Builder& builder) const;

 private:
  ops::LayerNorm operands(const Pass& pass) const;

  float gain_offset_;
  ParameterId gain_;
  std::optional<ParameterId> bias_;
  float epsilon_;
};

}  // namespace lockstep::model

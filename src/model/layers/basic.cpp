#include "model/layers/basic.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

Selection weights_in(const LinearShard& shard, Index in, Index out) {
  if (!shard.outputs.empty()) return {shard.outputs, {0, in}, in};
  return shard.inputs.empty() ? Selection() : Selection({{0, out}}, shard.inputs, in);
}

Selection biases_in(const LinearShard& shard) {
  return shard.outputs.empty() ? Selection() : Selection(shard.outputs, {0, 1}, 1);
}

ops::Product restricted(ops::Product product, Linear::Rows rows) {
  if (!rows) return product;
  const auto slice = [&](auto&... tensors) {
    ((tensors = tensors.empty() ? tensors : tensors.slice_rows(*rows)), ...);
  };
  ops::Epilogue& after = product.epilogue;
  slice(product.a.matrix, product.out, after.residual, after.activated, after.activation_backward,
        after.gate);
  after.dropout.first_row += rows->begin;
  return product;
}

}  // namespace

ParameterId add_elementwise(const Builder& builder, const std::string& name, const std::vector<Index>& shape,
                            Initial initial, const LinearShard& shard) {
  return builder.model.parameters.add(
      {name, shape, initial, weights_in(shard, shape.size() == 1 ? 1 : shape.back(), shape.front()),
       shard.outputs.empty() ? Axis::none : Axis::tensor, OptimizerGroup::vectors});
}

Linear::Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation,
               bool biased, const LinearShard& shard)
    : weight_(builder.model.parameters.add(
          {name + ".weight",
           {out, in},
           {.deviation = deviation},
           weights_in(shard, in, out),
           shard.outputs.empty() && shard.inputs.empty() ? Axis::none : Axis::tensor})) {
  builder.model.parameters[weight_].coarsest = Precision::q4_0;
  stack(builder, {out});
  if (biased) {
    bias_ = builder.model.parameters.add(
        {name + ".bias", {out}, {}, biases_in(shard), shard.outputs.empty() ? Axis::none : Axis::tensor});
  }
  adapter_ = Adapter::if_targeted(builder, name, weight_, shard);
}

void Linear::stack(const Builder& builder, std::vector<Index> heights) const {
  if (builder.is_in_block) builder.model.parameters[weight_].matrices = std::move(heights);
}

ops::Product Linear::forward_product(const Pass& pass, ConstTensor x, Tensor y, bool adds_bias,
                                     const ops::Epilogue& epilogue, Rows rows) const {
  return restricted({.a = plain(x),
                     .b = transposed(pass.weights[weight_]),
                     .out = y,
                     .bias = adds_bias ? if_present(pass.weights, bias_) : Tensor{},
                     .epilogue = epilogue,
                     .may_round = pass.decoding == nullptr},
                    rows);
}

ops::Product Linear::input_product(const Pass& pass, ConstTensor d_y, Tensor d_x, bool accumulate,
                                   const ops::Epilogue& epilogue, Rows rows) const {
  return restricted({.a = plain(d_y),
                     .b = plain(pass.weights[weight_]),
                     .out = d_x,
                     .accumulate = accumulate,
                     .epilogue = epilogue,
                     .may_round = true},
                    rows);
}

ops::Product Linear::weight_product(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  return {.a = transposed(d_y),
          .b = plain(x),
          .out = pass.gradients[weight_],
          .a_row_sums = if_present(pass.gradients, bias_),
          .may_round = true};
}

// Which factor is transposed tells the three products apart.
void Linear::multiply(const Pass& pass, const ops::Product& product, Rows rows) const {
  if (!adapter_) return pass.kernels.matmul(product);
  if (product.b.transposed) return adapter_->forward(pass, product, rows ? rows->begin : 0);
  if (!product.a.transposed) return adapter_->backward_input(pass, product, rows ? rows->begin : 0);
  pass.kernels.matmul(product);
  adapter_->backward_weights(pass, product.b.matrix, product.a.matrix);
}

void Linear::forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue,
                     Rows rows) const {
  multiply(pass, forward_product(pass, x, y, /*adds_bias=*/true, epilogue, rows), rows);
}

void Linear::forward_without_bias(const Pass& pass, ConstTensor x, Tensor y, Rows rows) const {
  multiply(pass, forward_product(pass, x, y, /*adds_bias=*/false, {}, rows), rows);
}

void Linear::backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, const ops::Epilogue& epilogue,
                            Rows rows) const {
  multiply(pass, input_product(pass, d_y, d_x, /*accumulate=*/false, epilogue, rows), rows);
}

void Linear::add_backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, Rows rows) const {
  multiply(pass, input_product(pass, d_y, d_x, /*accumulate=*/true, {}, rows), rows);
}

void Linear::backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  multiply(pass, weight_product(pass, x, d_y));
}

Norm::Norm(const Builder& builder, const std::string& name, Index width)
    : gain_offset_(builder.settings.norm == NormKind::rms_1p ? 1 : 0),
      gain_(builder.model.parameters.add(name + ".weight", {width}, {.mean = 1 - gain_offset_})),
      epsilon_(static_cast<float>(builder.settings.norm_epsilon)) {
  if (builder.settings.norm == NormKind::layer)
    bias_ = builder.model.parameters.add(name + ".bias", {width}, {});
}

ops::LayerNorm Norm::operands(const Pass& pass) const {
  return {pass.weights[gain_], if_present(pass.weights, bias_), epsilon_, /*centred=*/bias_.has_value(),
          gain_offset_};
}

void Norm::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  pass.kernels.layer_norm_forward(operands(pass), x, y);
}

void Norm::backward(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                    Vector<float> scratch) const {
  pass.kernels.layer_norm_backward(operands(pass), x, d_y, d_residual,
                                   {d_x, pass.gradients[gain_], if_present(pass.gradients, bias_)}, scratch);
}

void Norm::mark_gradients_partial(const Builder& builder) const {
  builder.model.parameters[gain_].has_partial_gradient = true;
  if (bias_) builder.model.parameters[*bias_].has_partial_gradient = true;
}

}  // namespace lockstep::model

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

}  // namespace

Linear::Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation,
               bool biased, const LinearShard& shard)
    : weight_(builder.model.parameters.add(
          {name + ".weight",
           {out, in},
           {.deviation = deviation},
           weights_in(shard, in, out),
           shard.outputs.empty() && shard.inputs.empty() ? Axis::none : Axis::tensor})) {
  builder.model.parameters[weight_].coarsest = Precision::q4_0;
  if (biased) {
    bias_ = builder.model.parameters.add(
        {name + ".bias", {out}, {}, biases_in(shard), shard.outputs.empty() ? Axis::none : Axis::tensor});
  }
  adapter_ = Adapter::if_targeted(builder, name, weight_, shard);
}

void Linear::multiply(const Pass& pass, ConstTensor x, Tensor y, ConstTensor bias,
                      const ops::Epilogue& epilogue) const {
  const ops::Product product{.a = plain(x),
                             .b = transposed(pass.weights[weight_]),
                             .out = y,
                             .bias = bias,
                             .epilogue = epilogue,
                             .may_round = pass.decoding == nullptr};
  adapter_ ? adapter_->forward(pass, product) : pass.kernels.matmul(product);
}

void Linear::multiply_back(const Pass& pass, ConstTensor d_y, Tensor d_x, bool accumulate,
                           const ops::Epilogue& epilogue) const {
  const ops::Product product{.a = plain(d_y),
                             .b = plain(pass.weights[weight_]),
                             .out = d_x,
                             .accumulate = accumulate,
                             .epilogue = epilogue,
                             .may_round = true};
  adapter_ ? adapter_->backward_input(pass, product) : pass.kernels.matmul(product);
}

void Linear::forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue) const {
  multiply(pass, x, y, if_present(pass.weights, bias_), epilogue);
}

void Linear::forward_without_bias(const Pass& pass, ConstTensor x, Tensor y) const {
  multiply(pass, x, y, {}, {});
}

void Linear::backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x,
                            const ops::Epilogue& epilogue) const {
  multiply_back(pass, d_y, d_x, /*accumulate=*/false, epilogue);
}

void Linear::add_backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x) const {
  multiply_back(pass, d_y, d_x, /*accumulate=*/true, {});
}

void Linear::backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  pass.kernels.matmul({.a = transposed(d_y),
                       .b = plain(x),
                       .out = pass.gradients[weight_],
                       .a_row_sums = if_present(pass.gradients, bias_),
                       .may_round = true});
  if (adapter_) adapter_->backward_weights(pass, x, d_y);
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
  const auto [d_gain, d_bias] = gradients(pass);
  pass.kernels.layer_norm_backward(operands(pass), x, d_y, d_residual, {d_x, d_gain, d_bias}, scratch);
}

}  // namespace lockstep::model

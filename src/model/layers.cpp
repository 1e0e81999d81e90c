#include "model/layers.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

Selection weights_in(const Cut& cut, Index in, Index out) {
  if (!cut.outputs.empty()) return {cut.outputs, {0, in}, in};
  return cut.inputs.empty() ? Selection() : Selection({{0, out}}, cut.inputs, in);
}

Selection biases_in(const Cut& cut) {
  return cut.outputs.empty() ? Selection() : Selection(cut.outputs, {0, 1}, 1);
}

}  // namespace

Linear::Linear(ParameterList& parameters, const std::string& name, Index in, Index out, float deviation,
               bool biased, const Cut& cut)
    : weight_(
          parameters.add({name + ".weight", {out, in}, {.deviation = deviation}, weights_in(cut, in, out)})) {
  if (biased) bias_ = parameters.add({name + ".bias", {out}, {}, biases_in(cut)});
}

void Linear::forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue) const {
  pass.kernels.matmul({.a = plain(x),
                       .b = transposed(pass.weights[weight_]),
                       .out = y,
                       .bias = if_present(pass.weights, bias_),
                       .epilogue = epilogue});
}

void Linear::forward_without_bias(const Pass& pass, ConstTensor x, Tensor y) const {
  pass.kernels.matmul({.a = plain(x), .b = transposed(pass.weights[weight_]), .out = y});
}

void Linear::backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x,
                            const ops::Epilogue& epilogue) const {
  pass.kernels.matmul({.a = plain(d_y), .b = plain(pass.weights[weight_]), .out = d_x, .epilogue = epilogue});
}

void Linear::add_backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x) const {
  pass.kernels.matmul({.a = plain(d_y), .b = plain(pass.weights[weight_]), .out = d_x, .accumulate = true});
}

void Linear::backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  pass.kernels.matmul({.a = transposed(d_y),
                       .b = plain(x),
                       .out = pass.gradients[weight_],
                       .a_row_sums = if_present(pass.gradients, bias_)});
}

Norm::Norm(ParameterList& parameters, const std::string& name, const Settings& settings)
    : gain_(parameters.add(name + ".weight", {settings.hidden}, {.mean = 1})),
      epsilon_(static_cast<float>(settings.norm_epsilon)) {
  if (settings.norm == NormKind::layer) bias_ = parameters.add(name + ".bias", {settings.hidden}, {});
}

ops::LayerNorm Norm::operands(const Pass& pass) const {
  return {pass.weights[gain_], if_present(pass.weights, bias_), epsilon_, /*centred=*/bias_.has_value()};
}

void Norm::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  pass.kernels.layer_norm_forward(operands(pass), x, y);
}

void Norm::backward(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                    Vector<float> scratch) const {
  pass.kernels.layer_norm_backward(operands(pass), x, d_y, d_residual,
                                   {d_x, pass.gradients[gain_], if_present(pass.gradients, bias_)}, scratch);
}

void DropoutSite::forward(const Pass& pass, Tensor x) const {
  if (const ops::Dropout dropout = mask(pass); dropout.active()) pass.kernels.dropout(dropout, x, x);
}

ConstTensor DropoutSite::backward(const Pass& pass, ConstTensor d_y, Tensor buffer) const {
  if (!drops()) return d_y;
  pass.kernels.dropout(mask(pass), d_y, buffer);
  return buffer;
}

}  // namespace lockstep::model

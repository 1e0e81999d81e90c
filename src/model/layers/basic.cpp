#include "model/layers/basic.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

ops::Product restricted(ops::Product product, Linear::Rows rows) {
  if (!rows.range) return product;
  const auto slice = [&](auto&... tensors) {
    ((tensors = tensors.empty() ? tensors : tensors.slice_rows(*rows.range)), ...);
  };
  ops::Epilogue& after = product.epilogue;
  slice(product.a.matrix, product.out, after.residual, after.activated, after.activation_backward,
        after.gate);
  for (Index number = 0; number < product.more.count; ++number) slice(product.more.terms[number].a);
  after.dropout.first_row += rows.first_token;
  return product;
}

}  // namespace

ParameterId add_elementwise(const Builder& builder, const std::string& name, const std::vector<Index>& shape,
                            Initial initial, const LinearShard& shard) {
  Parameter parameter = sharded_parameter(name, shape, initial, shard);
  parameter.optimizer_group = OptimizerGroup::vectors;
  return builder.model.parameters.add(std::move(parameter));
}

Linear::Linear(const Builder& builder, const std::string& name, Index in, Index out, float deviation,
               bool biased, const LinearShard& shard)
    : weight_(builder.model.parameters.add(
          sharded_parameter(name + ".weight", {out, in}, {.deviation = deviation}, shard))),
      adds_bias_(!shard.inputs || builder.parallel.is_first()) {
  builder.model.parameters[weight_].coarsest = Precision::q4_0;
  stack(builder, {out});
  if (biased)
    bias_ = builder.model.parameters.add(sharded_parameter(name + ".bias", {out}, {}, {shard.outputs}));
  if (shard.inputs) forward_parts_ = {builder.parallel.own_parts(), shard.inputs->grain};
  if (builder.parallel.cuts_sums() && !shard.outputs.empty()) {
    backward_parts_ = builder.parallel.own_parts();
    outputs_ = shard.outputs;
  }
  adapter_ = Adapter::if_targeted(builder, name, weight_, shard);
}

void Linear::stack(const Builder& builder, std::vector<Index> heights) const {
  if (builder.is_in_block) builder.model.parameters[weight_].matrices = std::move(heights);
}

ops::Product Linear::forward_product(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue,
                                     Rows rows) const {
  return restricted({.a = plain(x),
                     .b = transposed(pass.weights[weight_]),
                     .out = y,
                     .bias = adds_bias_ ? if_present(pass.weights, bias_) : Tensor{},
                     .epilogue = epilogue,
                     .parts = forward_parts_,
                     .may_round = pass.decoding == nullptr},
                    rows);
}

ops::Product Linear::input_product(const Pass& pass, std::span<const Reader> readers, ops::Product result,
                                   Rows rows) {
  result.parts.count = readers.front().linear->backward_parts_;
  result.may_round = true;
  for (const auto& [linear, d_y] : readers)
    add_term(result, d_y, pass.weights[linear->weight_], linear->outputs_);
  return restricted(result, rows);
}

ops::Product Linear::weight_product(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  return {.a = transposed(d_y),
          .b = plain(x),
          .out = pass.gradients[weight_],
          .a_row_sums = if_present(pass.gradients, bias_),
          .may_round = true};
}

void Linear::forward(const Pass& pass, ConstTensor x, Tensor y, const ops::Epilogue& epilogue,
                     Rows rows) const {
  const ops::Product product = forward_product(pass, x, y, epilogue, rows);
  adapter_ ? adapter_->forward(pass, product, rows.first_token) : pass.kernels.matmul(product);
}

void Linear::backward_input(const Pass& pass, ConstTensor d_y, Tensor d_x, const ops::Epilogue& epilogue,
                            Rows rows) const {
  const Reader reader{this, d_y};
  backward_input(pass, {&reader, 1}, {.out = d_x, .epilogue = epilogue}, rows);
}

void Linear::backward_input(const Pass& pass, std::span<const Reader> readers, const ops::Product& result,
                            Rows rows) {
  ops::Product product = input_product(pass, readers, result, rows);
  for (Index number = 0; const auto& [linear, d_y] : readers) {
    if (!linear->adapter_) continue;
    linear->adapter_->add_to_input_gradient(pass, rows.range ? d_y.slice_rows(*rows.range) : d_y, product,
                                            rows.first_token, number++);
  }
  pass.kernels.matmul(product);
}

void Linear::backward_weights(const Pass& pass, ConstTensor x, ConstTensor d_y) const {
  pass.kernels.matmul(weight_product(pass, x, d_y));
  if (adapter_) adapter_->backward_weights(pass, x, d_y);
}

Norm::Norm(const Builder& builder, const std::string& name, Index width)
    : width_(width),
      gain_offset_(builder.settings.norm == NormKind::rms_1p ? 1 : 0),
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

void Norm::backward_of_heads(const Pass& pass, const TensorParallel& parallel, ConstTensor x, ConstTensor d_y,
                             Tensor d_x, Vector<float> scratch) const {
  if (parallel.parts() == 1 || !is_trained(pass)) return backward(pass, x, d_y, {}, d_x, scratch);
  const Tensor table = table_in(scratch, parallel.parts());
  for (Index part = 0; part < parallel.own_parts(); ++part) {
    const Range cols = ops::part_of_sum(x.cols, parallel.own_parts(), part, width_);
    const Index row = Index{parallel.rank()} * parallel.own_parts() + part;
    backward_into(pass, x.slice_cols(cols), d_y.slice_cols(cols), {}, d_x.slice_cols(cols), scratch,
                  table.slice_rows({row, row + 1}));
  }
  parallel.gather_rows(pass, table);
  add_up(pass, table);
}

bool Norm::is_trained(const Pass& pass) const {
  return !pass.gradients[gain_].empty() || !if_present(pass.gradients, bias_).empty();
}

// One more row follows it, for the sum.
Tensor Norm::table_in(Vector<float> scratch, Index terms) const {
  return dense_tensor(row_of(scratch.slice({scratch.size - table_floats(terms, width_), scratch.size})).data,
                      Precision::fp32, terms, bias_ ? 2 * width_ : width_);
}

void Norm::backward_into(const Pass& pass, ConstTensor x, ConstTensor d_y, ConstTensor d_residual, Tensor d_x,
                         Vector<float> scratch, Tensor terms) const {
  pass.kernels.layer_norm_backward(
      operands(pass), x, d_y, d_residual,
      {d_x, terms.slice_cols({0, width_}), bias_ ? terms.slice_cols({width_, 2 * width_}) : Tensor{}},
      scratch);
}

void Norm::add_up(const Pass& pass, Tensor table) const {
  const Vector<float> sum{table.as<float>().row(table.rows), table.cols};
  pass.kernels.ordered_sum({.terms = {table}, .sum = sum});
  for (Index first = 0; const Tensor gradient : {pass.gradients[gain_], if_present(pass.gradients, bias_)}) {
    if (!gradient.empty()) pass.kernels.convert(row_of(sum.slice({first, first + width_})), gradient);
    first += width_;
  }
}

}  // namespace lockstep::model

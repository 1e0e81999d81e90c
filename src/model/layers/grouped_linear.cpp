#include "model/layers/grouped_linear.hpp"

#include <algorithm>
#include <functional>

namespace lockstep::model {

// Adapters take turns in one scratch memory, so their experts go one by one.
template <class ProductOf>
void GroupedLinear::multiply(const Pass& pass, const ExpertRows& rows, const ProductOf& product_of) const {
  const auto product = [&](Index group) {
    return product_of(linears_[rows.groups[group].expert], rows.groups[group].rows);
  };
  if (std::ranges::none_of(linears_, &Linear::has_adapter))
    return pass.kernels.grouped_matmul(rows.count, std::cref(product));
  for (Index group = 0; group < rows.count; ++group)
    linears_[rows.groups[group].expert].multiply(pass, product(group));
}

void GroupedLinear::forward(const Pass& pass, const ExpertRows& rows, ConstTensor x, Tensor y,
                            const ops::Epilogue& epilogue, bool adds_bias) const {
  multiply(pass, rows, [&](const Linear& linear, Range own) {
    return linear.forward_product(pass, x, y, adds_bias, epilogue, own);
  });
}

void GroupedLinear::backward_input(const Pass& pass, const ExpertRows& rows, ConstTensor d_y, Tensor d_x,
                                   bool accumulate, const ops::Epilogue& epilogue) const {
  multiply(pass, rows, [&](const Linear& linear, Range own) {
    return linear.input_product(pass, d_y, d_x, accumulate, epilogue, own);
  });
}

void GroupedLinear::backward_weights(const Pass& pass, const ExpertRows& rows, ConstTensor x,
                                     ConstTensor d_y) const {
  multiply(pass, rows, [&](const Linear& linear, Range own) {
    return linear.weight_product(pass, x.slice_rows(own), d_y.slice_rows(own));
  });
}

}  // namespace lockstep::model

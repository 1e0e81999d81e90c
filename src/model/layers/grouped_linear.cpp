#include "model/layers/grouped_linear.hpp"

#include <algorithm>
#include <functional>

namespace lockstep::model {

namespace {

// Calls one_by_one(a group) for each, or else carries out all product_of(a group) together.
template <class ProductOf, class OneByOne>
void multiply_groups(const Pass& pass, const ExpertRows& rows, bool has_adapters, const ProductOf& product_of,
                     const OneByOne& one_by_one) {
  const auto product = [&](Index group) { return product_of(rows.groups[group]); };
  if (!has_adapters) return pass.kernels.grouped_matmul(rows.count, std::cref(product));
  for (Index group = 0; group < rows.count; ++group) one_by_one(rows.groups[group]);
}

// An expert counts its tokens from 0, as its place among the rows depends on the layout.
Linear::Rows as_tokens(const ExpertRows::Group& own) { return {own.rows, 0}; }

}  // namespace

void GroupedLinear::forward(const Pass& pass, const ExpertRows& rows, ConstTensor x, Tensor y,
                            const ops::Epilogue& epilogue) const {
  const auto product_of = [&](ExpertRows::Group own) {
    return linears_[own.expert].forward_product(pass, x, y, epilogue, own.rows);
  };
  multiply_groups(pass, rows, has_adapters(), product_of, [&](ExpertRows::Group own) {
    linears_[own.expert].forward(pass, x, y, epilogue, as_tokens(own));
  });
}

void GroupedLinear::backward_input(const Pass& pass, const ExpertRows& rows, std::span<const Reader> readers,
                                   Tensor d_x, const ops::Epilogue& epilogue) {
  const auto of_expert = [&](Index expert) {
    std::array<Linear::Reader, 2> each{};
    for (Index number = 0; const auto& [layers, d_y] : readers)
      each.at(number++) = {&layers->linears_[expert], d_y};
    return each;
  };
  const ops::Product result{.out = d_x, .epilogue = epilogue};
  multiply_groups(
      pass, rows,
      std::ranges::any_of(readers, [](const Reader& reader) { return reader.layers->has_adapters(); }),
      [&](ExpertRows::Group own) {
        return Linear::input_product(pass, {of_expert(own.expert).data(), readers.size()}, result, own.rows);
      },
      [&](ExpertRows::Group own) {
        Linear::backward_input(pass, {of_expert(own.expert).data(), readers.size()}, result, as_tokens(own));
      });
}

void GroupedLinear::backward_weights(const Pass& pass, const ExpertRows& rows, ConstTensor x,
                                     ConstTensor d_y) const {
  multiply_groups(
      pass, rows, has_adapters(),
      [&](ExpertRows::Group own) {
        return linears_[own.expert].weight_product(pass, x.slice_rows(own.rows), d_y.slice_rows(own.rows));
      },
      [&](ExpertRows::Group own) {
        linears_[own.expert].backward_weights(pass, x.slice_rows(own.rows), d_y.slice_rows(own.rows));
      });
}

}  // namespace lockstep::model

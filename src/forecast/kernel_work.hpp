#pragma once

#include "ops/kernels.hpp"
#include "ops/recurrence.hpp"

// What the kernels that take a step's time have to do, in the terms in which their rates are measured.
namespace lockstep::forecast {

// A kernel takes flops / its rate + bytes / the memory's bandwidth.
struct Work {
  double flops = 0;
  double bytes = 0;
};

inline double size_of(ConstTensor tensor) {
  return 1.0 * tensor.rows * tensor.cols * bytes_per_element(tensor.precision);
}

// For a pass with some arithmetic in it. A CPU does that in fp32, and gains little from 16 bits.
inline double worked_size_of(ConstTensor tensor, ops::Target target) {
  return target == ops::Target::cpu ? 1.0 * tensor.rows * tensor.cols * sizeof(float) : size_of(tensor);
}

// The bytes are those that the multiplying does not hide, which is what makes small and flat products slower.
// The factors below were fitted to the CPU kernels, call by call, in the steps of seven models.
inline Work work_of(const ops::Product& product, ops::Target target) {
  if (product.out.empty()) return {0, product.a_row_sums.empty() ? 0 : size_of(product.a.matrix)};
  const ops::Epilogue& after = product.epilogue;
  double depth = 0;
  double operands = (product.accumulate ? 0.7 : 0.35) * size_of(product.out);
  for (Index number = 0; number < product.terms(); ++number) {
    depth += static_cast<double>(product.depth_of(number));
    operands += 0.75 * size_of(product.term(number).a) + 1.5 * size_of(product.term(number).b.matrix);
  }
  const double activation = after.activated.empty() && after.activation_backward.empty() && after.cap == 0
                                ? 0
                                : 3 * worked_size_of(product.out, target);
  return {2.0 * product.out.rows * product.out.cols * depth,
          operands + 1.5 * size_of(after.residual) + activation};
}

// The forward pass. Tiles on the diagonal are computed whole, and each score also needs its softmax, which
// is counted as so many more elements of a head: the FLOPs are the true ones for long sequences and heads of
// 64.
inline Work work_of(const ops::Attention& attention) {
  constexpr double kTile = 64;
  constexpr double kSoftmax = 24;
  constexpr double kMask = 12;
  const double scores =
      attention.out.rows * attention.heads * (attention.scoring.mean_keys(attention.sequence) + kTile / 2);
  const double width = attention.head_size() + kSoftmax * (attention.scoring.cap > 0 ? 2 : 1) +
                       (attention.dropout.active() ? kMask : 0);
  return {4 * scores * width * 64 / (64 + kSoftmax),
          2 * (size_of(attention.in.q) + 2 * size_of(attention.in.k) + size_of(attention.out))};
}

// It forms the scores again, and so has five products for the forward pass's two.
constexpr double kAttentionBackward = 2.5;

// The forward pass: three products with the state, and four among a chunk's tokens.
inline Work work_of(const ops::DeltaRule& rule) {
  const ops::DeltaShape& shape = rule.shape;
  const Index multiply_adds =
      3 * shape.key_size * shape.value_size + 2 * ops::kDeltaChunk * (shape.key_size + shape.value_size);
  return {2.0 * rule.out.rows * shape.value_heads * multiply_adds,
          2 * (size_of(rule.in.qkv) + size_of(rule.out) + 1.0 * rule.states.size * sizeof(float))};
}

// The second half of the backward pass. The first, like the forward pass, goes through the chunks in turn.
constexpr double kDeltaInputsBackward = 1.8;

}  // namespace lockstep::forecast

#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/view.hpp"
#include "ops/dropout.hpp"

// The arguments of the kernels that have many.
namespace lockstep::ops {

using TokenIds = Vector<const std::int32_t>;

constexpr float kLog2E = 1.44269504F;

// GELU(z) = z / 2 * (1 + tanh(kGeluScale * z * (1 + kGeluCubic * z^2)))
constexpr float kGeluScale = 0.79788456F;
constexpr float kGeluCubic = 0.044715F;

struct Factor {
  ConstTensor matrix;
  bool transposed = false;

  Index rows() const { return transposed ? matrix.cols : matrix.rows; }
  Index cols() const { return transposed ? matrix.rows : matrix.cols; }
};

inline Factor plain(ConstTensor matrix) { return {matrix, false}; }
inline Factor transposed(ConstTensor matrix) { return {matrix, true}; }

// What happens to a finished product while it is still in cache. Use one of the three. All are [m, n].
struct Epilogue {
  // out = residual + dropout(out)
  ConstTensor residual;
  Dropout dropout;
  // gelu = GELU(out)
  Tensor gelu;
  // out *= GELU'(z), and then z = GELU(z): the backward pass gets the activation back for free.
  Tensor gelu_backward;
};

// out = a b + bias, or out += a b.    a: [m, k]    b: [k, n]    out: [m, n]
// `out` may be fp32 where the others have 16 bits.
struct Product {
  Factor a;
  Factor b;
  Tensor out;
  bool accumulate = false;
  ConstTensor bias;  // [1, n]
  Epilogue epilogue;
  Tensor a_row_sums;  // [1, m], for a transposed `a`: beside a weight's gradient, its bias's
};

// y = (x - mean) / sqrt(variance + epsilon) * gain + bias, row by row.    gain, bias: [1, hidden]
struct LayerNorm {
  ConstTensor gain;
  ConstTensor bias;
  float epsilon;
};

struct LayerNormGradients {
  Tensor x;
  Tensor gain;
  Tensor bias;
};

// The gradients of gain and bias are summed over chunks of this many rows, and then over the chunks.
constexpr Index kNormChunkRows = 16;

// Floats that the backward pass needs: two statistics a row, and two partial sums a chunk.
constexpr Index layer_norm_scratch(Index rows, Index hidden) {
  return 2 * rows + 2 * ceil_div(rows, kNormChunkRows) * hidden;
}

template <class TensorType>
struct Qkv {
  TensorType q, k, v;  // each [samples * sequence, heads * head size]
};

// Causal attention: dropout(softmax(q k^T / sqrt(head size))) v, for each head of each sample.
struct Attention {
  Qkv<ConstTensor> in;
  Index sequence;
  Index heads;
  Dropout dropout;        // its rows are (sample, head, query), its columns the keys
  Tensor out;             // [samples * sequence, heads * head size]
  Vector<float> log_sum;  // [samples, heads, sequence]: log2 of each softmax's denominator

  Index samples() const { return out.rows / sequence; }
  Index head_size() const { return out.cols / heads; }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(head_size())); }
};

// Norms are combined from the sums of squares of blocks of this many elements.
constexpr Index kBlock = 4096;

// sum = (((sum +) row + row) + row) + ..., over the rows of each tensor of `terms` in turn.
struct OrderedSum {
  std::array<ConstTensor, 3> terms;  // each [any, n]
  bool accumulate;
  Vector<float> sum;            // [n]
  Vector<float> block_squares;  // [ceil(n / kBlock)], of the result; optional
};

}  // namespace lockstep::ops

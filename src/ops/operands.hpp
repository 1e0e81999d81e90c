#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/view.hpp"
#include "ops/activation.hpp"
#include "ops/dropout.hpp"

// The arguments of the kernels that have many.
namespace lockstep::ops {

using TokenIds = Vector<const std::int32_t>;

constexpr float kLog2E = 1.44269504F;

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
  // activated = f(out)
  Tensor activated;
  // out *= f'(z), and then z = f(z): the backward pass gets the activation back for free.
  Tensor activation_backward;

  Activation activation = Activation::gelu_tanh;
  // For SwiGLU, whose f(z) is SiLU(gate) * z. The backward form replaces it with its gradient.
  Tensor gate;
};

// out = a b + bias, or out += a b.    a: [m, k]    b: [k, n]    out: [m, n]
// `out` may be fp32 where the others have 16 bits. For a frozen weight's gradient it is empty, and only
// the row sums are formed, if any.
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
  bool centred = true;  // RMSNorm is not: it takes the mean to be 0, and has no bias
};

// Those of a frozen gain or bias are empty.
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

// Rotary positions: in each head, elements i and i + pairs turn by the angle position * frequencies[i], a
// product rounded to fp32. Elements from 2 * pairs on stay as they are.
struct Rotation {
  static constexpr Index kMostPairs = 256;

  Index head_size;
  Index pairs;
  float frequencies[kMostPairs];
};

// Row t of the result is table[ids[t] - first_id], or zeros if the table has no such row.
struct Lookup {
  TokenIds ids;
  ConstTensor table;  // [any, hidden]
  Index first_id = 0;
};

template <class TensorType>
struct Qkv {
  TensorType q;     // [samples * sequence, heads * head size]
  TensorType k, v;  // [samples * sequence, key/value heads * head size]
};

// Causal attention: dropout(softmax(q k^T / sqrt(head size))) v, for each head of each sample. A group of
// consecutive heads shares one head of keys and values.
struct Attention {
  Qkv<ConstTensor> in;
  Index sequence;
  Index heads;
  Dropout dropout;        // its rows are (sample, head, query), its columns the keys
  Tensor out;             // [samples * sequence, heads * head size]
  Vector<float> log_sum;  // [samples, heads, sequence]: log2 of each softmax's denominator
  // [samples, sequence]: query t sees the keys from first_visible[t] to t. Within a sample it never
  // decreases. If it is empty, all see key 0.
  TokenIds first_visible;
  Index absent_heads = 0;  // those of other ranks: dropout's rows pass over them after each sample

  // Of a head's first query.
  Index dropout_row(Index sample, Index head) const {
    return (sample * (heads + absent_heads) + head) * sequence;
  }

  Index samples() const { return out.rows / sequence; }
  Index head_size() const { return out.cols / heads; }
  Index heads_per_group() const { return in.q.cols / in.k.cols; }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(head_size())); }
};

// Floats that the backward pass needs: one for each query, or each head's own terms in the gradients of keys
// and values that are shared or have 16 bits.
constexpr Index attention_scratch(Index tokens, Index heads, Index kv_heads, Index head_size,
                                  Precision precision) {
  return tokens * heads * (kv_heads < heads || precision != Precision::fp32 ? 2 * head_size : 1);
}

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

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

// Attention for generation, which remembers the keys and values of the tokens before.

// The keys of this many positions are stored side by side, so that a vector holds one element of many.
constexpr Index kCacheBlock = 64;

// What one layer remembers of several sequences, each in a slot of its own.
struct CacheShape {
  Index slots;
  Index heads;     // key/value heads
  Index capacity;  // positions, in whole blocks
  Index head_size;

  // Of the keys, and as many of the values.
  LOCKSTEP_KERNEL_FUNCTION Index elements() const { return slots * heads * capacity * head_size; }

  // Keys are [slots, heads, capacity / kCacheBlock, head size, kCacheBlock].
  LOCKSTEP_KERNEL_FUNCTION Index key(Index slot, Index head, Index position) const {
    return value(slot, head, position - position % kCacheBlock) + position % kCacheBlock;
  }
  // Values are [slots, heads, capacity, head size].
  LOCKSTEP_KERNEL_FUNCTION Index value(Index slot, Index head, Index position) const {
    return ((slot * heads + head) * capacity + position) * head_size;
  }
};

// Stores each token's key and value at its position in its slot. Then each query attends to the positions of
// its slot up to its own. Tokens may come in any order, and a token's result has the same bits whichever
// others come with it.
struct CachedAttention {
  Qkv<ConstTensor> in;  // q: [tokens, heads * head size]    k, v: [tokens, key/value heads * head size]
  Vector<const std::int32_t> slots;      // [tokens]
  Vector<const std::int32_t> positions;  // [tokens]
  CacheShape shape;
  Tensor cache;  // [2, shape.elements()]: keys and values
  Tensor out;    // as q

  // Query heads that share a key/value head.
  Index group() const { return in.q.cols / in.k.cols; }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(shape.head_size)); }
};

// The loss over a vocabulary that is divided among ranks.

// All that the loss needs to know of some of a token's logits.
struct LogitSummary {
  float largest;
  float sum;        // of exp(logit - largest)
  float at_target;  // the target's logit, or 0 if it is not among them
};

// One rank's columns of the logits.
struct LogitPart {
  Tensor logits;  // [tokens, the part's ids]
  Index first_id;
  Vector<const std::int32_t> targets;  // [tokens]
};

// Of all of a token's logits.    parts: [parts, tokens]
LOCKSTEP_KERNEL_FUNCTION LogitSummary join_summaries(Matrix<const LogitSummary> parts, Index token) {
  LogitSummary whole{parts(0, token).largest, 0, 0};
  for (Index part = 1; part < parts.rows; ++part)
    whole.largest = std::fmax(whole.largest, parts(part, token).largest);
  for (Index part = 0; part < parts.rows; ++part) {
    const LogitSummary& summary = parts(part, token);
    whole.sum += summary.sum * std::exp(summary.largest - whole.largest);
    whole.at_target += summary.at_target;
  }
  return whole;
}

LOCKSTEP_KERNEL_FUNCTION float loss_of(const LogitSummary& whole) {
  return std::log(whole.sum) + (whole.largest - whole.at_target);
}

}  // namespace lockstep::ops

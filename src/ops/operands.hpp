#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>

#include "core/math.hpp"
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

// What happens to a finished product while it is still in cache. Use one of the four. All are [m, n].
struct Epilogue {
  // out = residual + dropout(out)
  ConstTensor residual;
  Dropout dropout;
  // activated = f(out)
  Tensor activated;
  // out *= f'(z), and then z = f(z): the backward pass gets the activation back for free.
  Tensor activation_backward;

  Activation activation = Activation::gelu_tanh;
  // For a gated activation. The backward form replaces it with its gradient.
  Tensor gate;

  // out = capped(out, cap)
  float cap = 0;
};

// On a CPU, a sum that tensor ranks might share is formed in parts, which are then added in pairs, and pairs
// of pairs. A rank has a half or a quarter of those, and the ranks' terms are added likewise, so the bits are
// the same.
constexpr Index kMostParts = 8;
// As a grain: all of it belongs to the first part.
constexpr Index kUncut = Index{1} << 60;

// Part `part` of [0, total), which begins on a multiple of `grain`. The parts are a power of two, and are
// found by halving, so a half's own parts are those of the whole.
constexpr Range part_of_sum(Index total, Index parts, Index part, Index grain) {
  Range grains{0, ceil_div(total, grain)};
  for (Index half = parts / 2; half > 0; half /= 2) {
    const Index middle = grains.begin + ceil_div(grains.size(), 2);
    grains = (part & half) == 0 ? Range{grains.begin, middle} : Range{middle, grains.end};
  }
  return {std::min(grains.begin * grain, total), std::min(grains.end * grain, total)};
}

struct SumParts {
  Index count = 1;  // a power of two, up to kMostParts
  Index grain = kUncut;
};

// One more product in a sum of them, such as an adapter's. A part of the sum has that part of each one's
// depth.
struct ProductTerm {
  ConstTensor a;  // in the type of the first
  Factor b;
  Index grain = kUncut;
};

struct ProductTerms {
  std::array<ProductTerm, 9> terms;
  Index count = 0;

  bool empty() const { return count == 0; }
  const ProductTerm* begin() const { return terms.data(); }
  const ProductTerm* end() const { return terms.data() + count; }
  void add(const ProductTerm& term) { terms.at(count++) = term; }
};

// out = a b + bias, or out += a b.    a: [m, k]    b: [k, n]    out: [m, n]
// `out` may be fp32 where the others have 16 bits, and on a CPU `b` may have 16 where they are fp32. For a
// frozen weight's gradient it is empty, and only the row sums are formed, if any.
//
// `b` may be quantised. If it is transposed, as in a forward pass, the blocks of a plain `a` are rounded to 8
// bits, and each element is a chain of fma(a block's integer sum, both scales' product, so far). All back
// ends give that the same bits.
struct Product {
  Factor a;
  Factor b;
  Tensor out;
  bool accumulate = false;
  ConstTensor bias;  // [1, n]
  Epilogue epilogue;
  Tensor a_row_sums;  // [1, m], for a transposed `a`: beside a weight's gradient, its bias's
  // These two are for a plain `a`. The bias, or what `out` held, belongs to the first part.
  SumParts parts;
  ProductTerms more;
  // Whether 16-bit factors may be rounded again, by about as much, where that is faster. A row of `a` then
  // still meets a column of `b` in the same way, whichever others come with them.
  bool may_round = false;

  Index terms() const { return 1 + more.count; }
  ProductTerm term(Index number) const {
    return number == 0 ? ProductTerm{a.matrix, b, parts.grain} : more.terms[number - 1];
  }
  Index depth_of(Index number) const { return number == 0 ? a.cols() : more.terms[number - 1].a.cols; }
};

// Calls multiply(Product) for each term, one after the other.
template <class Multiply>
void term_by_term(Product product, const Multiply& multiply) {
  for (const ProductTerm& term : std::exchange(product.more, {})) {
    multiply(Product{plain(term.a), term.b, product.out, std::exchange(product.accumulate, true),
                     std::exchange(product.bias, {})});
  }
  multiply(product);
}

// y = (x - mean) / sqrt(variance + epsilon) * (gain_offset + gain) + bias.    gain, bias: [1, width]
// A row of x is one or several runs of that width, such as heads, and each is normalised on its own.
struct LayerNorm {
  ConstTensor gain;
  ConstTensor bias;
  float epsilon;
  bool centred = true;  // RMSNorm is not: it takes the mean to be 0, and has no bias
  float gain_offset = 0;
};

// Those of a frozen gain or bias are empty. Each has one row, or else one for each chunk (below).
struct LayerNormGradients {
  Tensor x;
  Tensor gain;
  Tensor bias;
};

// The gradients of gain and bias are summed over chunks of this many rows, and then over the chunks.
constexpr Index kNormChunkRows = 16;

// Floats that the backward pass needs: two statistics a run, and two partial sums a chunk.
constexpr Index layer_norm_scratch(Index rows, Index width, Index runs = 1) {
  return 2 * rows * runs + 2 * ceil_div(rows, kNormChunkRows) * width;
}

// Rotary positions: in each head, elements i and i + pairs turn by the angle position * frequency(i), a
// product rounded to fp32, and grow by `magnitude`. Elements from 2 * pairs on stay as they are.
struct Rotation {
  static constexpr Index kMostPairs = 256;

  Index head_size;
  Index pairs;
  float frequencies[kMostPairs];
  float magnitude = 1;
  // A sequence of more tokens than this, unless it is 0, has other frequencies. With `growth` they go on
  // falling as it grows, which is the dynamic NTK scaling.
  Index longest_short = 0;
  float long_frequencies[kMostPairs];
  float growth = 0;

  LOCKSTEP_KERNEL_FUNCTION float frequency(Index pair, Index length) const {
    if (longest_short == 0 || length <= longest_short) return frequencies[pair];
    if (growth == 0 || pair == 0) return long_frequencies[pair];
    const float stretch = 1 + growth * static_cast<float>(length - longest_short) / longest_short;
    return long_frequencies[pair] * math::pow(stretch, -static_cast<float>(pair) / (pairs - 1));
  }
};

// Of each token.
struct Places {
  TokenIds positions;
  TokenIds lengths;  // of its sequence; read only by a rotation that has long frequencies
};

// Row t of the result is scale * table[ids[t] - first_id], or zeros if the table has no such row.
struct Lookup {
  TokenIds ids;
  ConstTensor table;  // [any, hidden]
  Index first_id = 0;
  float scale = 1;
  Index padding_id = -1;  // whose row gets no gradient
  bool replaces = false;  // in the backward pass, a token's term takes the place of its row
};

template <class TensorType>
struct Qkv {
  TensorType q;     // [samples * sequence, heads * head size]
  TensorType k, v;  // [samples * sequence, key/value heads * head size]
};

// How a query scores a key: capped(scale * q . k, cap), if that is among its last `window` keys.
struct Scoring {
  float scale = 0;   // 0: 1 / sqrt(head size)
  float cap = 0;     // 0: none
  Index window = 0;  // its own key included; 0: all

  float scale_for(Index head_size) const {
    return scale > 0 ? scale : 1 / std::sqrt(static_cast<float>(head_size));
  }
  // For a query that would otherwise see the keys from `first` on.
  LOCKSTEP_KERNEL_FUNCTION Index first_key(Index query, Index first = 0) const {
    return window > 0 && query - window >= first ? query - window + 1 : first;
  }
  // That a query sees on average, counting half of its own.
  double mean_keys(Index sequence) const {
    const auto most = static_cast<double>(window > 0 && window < sequence ? window : sequence);
    return most - most * most / (2.0 * static_cast<double>(sequence));
  }
};

// Texts that begin alike can share those tokens. A sample is then some trees, written depth first, and a
// token sees only its ancestors. Both are [samples, sequence].
struct Branches {
  TokenIds visible_until;  // the first query that does not see each key; empty if no sample branches
  TokenIds positions;      // by which a window then goes
};

// Causal attention: dropout(softmax(scores)) v, for each head of each sample. A group of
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
  Scoring scoring;
  Branches branches;  // forward only

  // Of a head's first query.
  Index dropout_row(Index sample, Index head) const {
    return (sample * (heads + absent_heads) + head) * sequence;
  }

  Index samples() const { return out.rows / sequence; }
  Index head_size() const { return out.cols / heads; }
  Index heads_per_group() const { return in.q.cols / in.k.cols; }
  float score_scale() const { return scoring.scale_for(head_size()); }
};

// Floats that the backward pass needs: one for each query, or each head's own terms in the gradients of keys
// and values that are shared or have 16 bits.
constexpr Index attention_scratch(Index tokens, Index heads, Index kv_heads, Index head_size,
                                  Precision precision) {
  return tokens * heads * (kv_heads < heads || precision != Precision::fp32 ? 2 * head_size : 1);
}

// Norms are combined from the sums of squares of blocks. A tensor's have this many elements, or a power of
// two that is less.
constexpr Index kBlock = 4096;

// The rows of each of `terms` are added in their order, the first's onto the sum if `accumulate`. The results
// are added in pairs, and pairs of pairs.
struct OrderedSum {
  std::array<ConstTensor, kMostParts> terms;  // each [any, n]; the empty ones come last
  bool accumulate;
  Vector<float> sum;            // [n]
  Vector<float> block_squares;  // [ceil(n / block)], of the result; optional
  Index block = kBlock;
};

// Attention for generation, which remembers the keys and values of the tokens before.

// The keys of this many positions are stored side by side, so that a vector holds one element of many.
constexpr Index kCacheBlock = 64;

// What one layer remembers of several sequences, each in a slot of its own.
struct CacheShape {
  Index slots;
  Index heads;     // key/value heads
  Index capacity;  // positions, in whole blocks; later ones take the place of the earliest
  Index head_size;

  // Of the keys, and as many of the values.
  LOCKSTEP_KERNEL_FUNCTION Index elements() const { return slots * heads * capacity * head_size; }

  // Keys are [slots, capacity / kCacheBlock, heads, head size, kCacheBlock].
  LOCKSTEP_KERNEL_FUNCTION Index key(Index slot, Index head, Index position) const {
    return value(slot, head, position - position % kCacheBlock) + position % kCacheBlock;
  }
  // Values are [slots, capacity / kCacheBlock, heads, kCacheBlock, head size].
  LOCKSTEP_KERNEL_FUNCTION Index value(Index slot, Index head, Index position) const {
    const Index block = (slot * capacity + position % capacity) / kCacheBlock;
    return ((block * heads + head) * kCacheBlock + position % kCacheBlock) * head_size;
  }
  // The keys, or the values, of the blocks that hold a slot's first positions.
  Range prefix(Index slot, Index positions) const {
    const Index held = positions < capacity ? round_up(positions, kCacheBlock) : capacity;
    return {value(slot, 0, 0), value(slot, 0, 0) + held * heads * head_size};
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
  Scoring scoring;
  ConstTensor sinks;  // [1, heads]; may be empty

  // Query heads that share a key/value head.
  Index group() const { return in.q.cols / in.k.cols; }
  float score_scale() const { return scoring.scale_for(shape.head_size); }
};

// DPO's loss, from the cross-entropies of a micro-batch's targets. The replies lie end to end among those,
// each chosen one before its rejected one.
//   margin = beta ((chosen - its reference) - (rejected - its reference))    loss = -log sigmoid(margin)
struct Preferences {
  enum Metric : std::uint8_t { loss, margin, accuracy, chosen_logp, rejected_logp };

  Vector<const std::int32_t> reply_ends;  // [pairs, 2]
  Vector<const float> reference;          // [pairs, 2]: the replies' log-probabilities
  float beta;
  Vector<const float> losses;  // [targets]
  Vector<float> weights;  // [targets]: the loss's derivative by each of those, and 0 after the last reply
  Matrix<float> metrics;  // [Metric, pairs]
};

// The loss over a vocabulary that is divided among ranks.

// All that the loss needs to know of some of a token's logits.
struct LogitSummary {
  float largest;
  float sum;        // of exp(logit - largest)
  float at_target;  // the target's logit, or 0 if it is not among them
};

// Some columns of the logits.
struct LogitPart {
  Tensor logits;  // [tokens, the part's ids]
  Index first_id;
  Vector<const std::int32_t> targets;  // [tokens]
  float cap = 0;  // that the logits have been through, and that their gradient goes back through
  // The gradient, but not the loss, also has the term z_loss * log(the sum of exp(logit))^2.
  float z_loss = 0;
  Index number = 0;  // among all parts
};

// Of all of a token's logits.    parts: [parts, tokens]
LOCKSTEP_KERNEL_FUNCTION LogitSummary join_summaries(Matrix<const LogitSummary> parts, Index token) {
  LogitSummary whole{parts(0, token).largest, 0, 0};
  for (Index part = 1; part < parts.rows; ++part)
    whole.largest = std::fmax(whole.largest, parts(part, token).largest);
  for (Index part = 0; part < parts.rows; ++part) {
    const LogitSummary& summary = parts(part, token);
    whole.sum += summary.sum * math::exp(summary.largest - whole.largest);
    whole.at_target += summary.at_target;
  }
  return whole;
}

// What the z-loss multiplies the softmax by, in the logits' gradient.
LOCKSTEP_KERNEL_FUNCTION float softmax_factor(const LogitSummary& whole, float z_loss) {
  return z_loss == 0 ? 1 : 1 + 2 * z_loss * (math::log(whole.sum) + whole.largest);
}

LOCKSTEP_KERNEL_FUNCTION float loss_of(const LogitSummary& whole) {
  return math::log(whole.sum) + (whole.largest - whole.at_target);
}

}  // namespace lockstep::ops

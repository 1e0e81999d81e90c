#pragma once

#include <cstdint>

#include "ops/operands.hpp"

// The arguments of the kernels that carry something from each token to the next.
namespace lockstep::ops {

// Which token each token of a micro-batch follows. Tokens are counted through all samples.
struct Lineage {
  Index sequence = 0;
  TokenIds first_visible;  // as Attention's: a document begins where it is the token itself
  TokenIds visible_until;  // as Branches'; forward only

  // Of the token's document.
  LOCKSTEP_KERNEL_FUNCTION Index first(Index token) const {
    return token - token % sequence + (first_visible.empty() ? 0 : first_visible[token]);
  }
  // The first token after this one that does not descend from it, in a sample that branches.
  LOCKSTEP_KERNEL_FUNCTION Index end_of_branch(Index token) const {
    return token - token % sequence + (visible_until.empty() ? sequence : visible_until[token]);
  }
  // -1 for the first of a document.
  LOCKSTEP_KERNEL_FUNCTION Index parent(Index token) const {
    if (token == first(token)) return -1;
    Index before = token - 1;
    while (end_of_branch(before) <= token) --before;
    return before;
  }
  // Whether it begins another branch of its document.
  LOCKSTEP_KERNEL_FUNCTION bool forks(Index token) const {
    return !visible_until.empty() && token != first(token) && end_of_branch(token - 1) <= token;
  }
};

// The next tokens of some sequences, for generation. Those of one sequence come in their order, and a token's
// result has the same bits whichever others come with it.
struct Continuation {
  TokenIds slots;        // [tokens]: the sequence of each
  TokenIds positions;    // [tokens]: at 0 a slot starts anew
  Matrix<float> states;  // [slots, what the op keeps of a sequence]
};

constexpr Index kMostTaps = 16;

// Each channel on its own: y[t] = SiLU(the sum over b < taps of weights[taps - 1 - b] * x[b tokens before
// t]). There are zeros before a document.
struct ShortConvolution {
  // The weights' gradient is summed over pieces of this many tokens, and then over the pieces.
  static constexpr Index kPiece = 128;

  ConstTensor x;        // [tokens, channels]
  ConstTensor weights;  // [channels, taps]
  Lineage lineage;

  // Floats: a slot has the last inputs as a ring, [taps, channels].
  static constexpr Index state(Index channels, Index taps) { return taps * channels; }
  static constexpr Index backward_scratch(Index tokens, Index channels, Index taps) {
    return ceil_div(tokens, kPiece) * channels * taps;
  }
};

// The tokens that meet in one set of matrix products. The state is kept before each such chunk.
constexpr Index kDeltaChunk = 64;
constexpr Index kWidestDeltaHead = 256;

// A group of consecutive value heads shares one head of queries and keys.
struct DeltaShape {
  // Matrices of a chunk's rows in which a team of threads works.
  static constexpr Index kTeamMatrices = 18;

  Index key_heads, value_heads;
  Index key_size, value_size;

  LOCKSTEP_KERNEL_FUNCTION Index group() const { return value_heads / key_heads; }
  LOCKSTEP_KERNEL_FUNCTION Index key_width() const { return key_heads * key_size; }
  LOCKSTEP_KERNEL_FUNCTION Index value_width() const { return value_heads * value_size; }
  LOCKSTEP_KERNEL_FUNCTION Index qkv_width() const { return 2 * key_width() + value_width(); }

  // Of the strips of a head's values that a CPU's threads take through the chunks.
  Index strip_width(Index sequences, Index threads) const {
    const Index strips = threads / (sequences * value_heads);
    return round_up(ceil_div(value_size, strips > 1 ? strips : 1), 32);
  }

  // The rest are floats. The heads' states are [value_heads, key_size, state_stride()].
  LOCKSTEP_KERNEL_FUNCTION Index state_stride() const { return round_up(value_size, 16); }
  LOCKSTEP_KERNEL_FUNCTION Index state() const { return value_heads * key_size * state_stride(); }
  Index states(Index samples, Index sequence) const {
    return samples * ceil_div(sequence, kDeltaChunk) * state();
  }
  // The states' gradients, and for each token that of its residual and two terms for each head.
  Index backward_scratch(Index samples, Index sequence) const {
    return states(samples, sequence) + samples * sequence * (value_width() + 2 * value_heads);
  }
  // An odd number of cache lines.
  LOCKSTEP_KERNEL_FUNCTION Index team_stride() const {
    const Index widest = key_size > value_size ? key_size : value_size;
    return (ceil_div(widest > kDeltaChunk ? widest : Index{kDeltaChunk}, 16) | 1) * 16;
  }
  LOCKSTEP_KERNEL_FUNCTION Index team_workspace() const {
    return (kTeamMatrices * kDeltaChunk + key_size) * team_stride();
  }
};

template <class TensorType>
struct DeltaInputs {
  TensorType qkv;             // [tokens, qkv_width()]: all Q, all K, all V
  TensorType beta, decay;     // [tokens, value_heads], before their functions
  TensorType a_log, dt_bias;  // [1, value_heads]; their gradients are empty if they are frozen
};

// The gated delta rule (Yang et al., 2025), in fp32. Each value head has a state S [key_size, value_size],
// which is 0 before a document. With q and k scaled to the lengths 1 / sqrt(key_size) and 1, each token does:
//   S *= exp(-exp(a_log) softplus(decay + dt_bias))     S += sigmoid(beta) k (v - S^T k)^T     out = S^T q
struct DeltaRule {
  DeltaShape shape;
  DeltaInputs<ConstTensor> in;
  Lineage lineage;
  Tensor out;               // [tokens, value_width()]
  Vector<float> states;     // DeltaShape::states, for the backward pass
  Vector<float> workspace;  // DeltaShape::team_workspace, for each team that is to work at once

  // Of a sample.
  LOCKSTEP_KERNEL_FUNCTION Index chunks() const { return ceil_div(lineage.sequence, kDeltaChunk); }
  LOCKSTEP_KERNEL_FUNCTION Index samples() const { return out.rows / lineage.sequence; }
};

}  // namespace lockstep::ops

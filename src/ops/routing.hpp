#pragma once

#include <cstdint>

#include "core/view.hpp"

// A mixture of experts gives each token to a few of them. Each such pair is a row of the experts' operands,
// where the rows are sorted by expert, and within an expert by token.
namespace lockstep::ops {

constexpr Index kMostExperts = 1024;

// Where each token's choices have gone.
struct Dispatch {
  Matrix<std::int32_t> row_of;    // [tokens, choices]; -1 for padding, which goes to no expert
  Matrix<float> weights;          // [tokens, choices]; empty if all are 1
  Vector<std::int32_t> token_of;  // [rows]; -1 for a row of zeros

  // Which of its token's choices a row is.
  LOCKSTEP_KERNEL_FUNCTION Index choice_of(Index row) const {
    Index choice = 0;
    while (row_of(token_of[row], choice) != row) ++choice;
    return choice;
  }
};

// What a router has done with one micro-batch, as sums over its tokens in one row of floats.
struct Load {
  Index experts;

  LOCKSTEP_KERNEL_FUNCTION static Index count(Index expert) { return expert; }
  LOCKSTEP_KERNEL_FUNCTION Index probability(Index expert) const { return experts + expert; }
  LOCKSTEP_KERNEL_FUNCTION Index z_loss() const { return 2 * experts; }  // the logits' log-sum-exp, squared
  LOCKSTEP_KERNEL_FUNCTION Index tokens() const { return 2 * experts + 1; }
  LOCKSTEP_KERNEL_FUNCTION Index size() const { return 2 * experts + 2; }
};

// An expert's rows are filled with zeros up to a multiple of `grain`. With a grain of 1 or more an idle
// expert has some too, and they make its gradient zero.
LOCKSTEP_KERNEL_FUNCTION Index rows_of_expert(Index count, Index grain, Index tokens) {
  const Index rows = grain == 0 ? count : round_up(count > 0 ? count : 1, grain);
  return rows < tokens ? rows : tokens;
}

// A token takes the experts with the largest score + bias, and among equals the first. The scores are the
// softmax of the logits, or their sigmoids, and they are also the weights.
struct Routing {
  static constexpr Index kChunk = 64;  // tokens, which one thread sorts and sums

  Matrix<const float> logits;  // [tokens, experts]
  ConstTensor bias;            // [1, experts]; optional
  bool sigmoid;
  bool normalises;  // so that a token's weights add up to 1
  // A sample's tokens after its last target are padding. If this is empty, there is none.
  Vector<const std::int32_t> target_of_token;
  Index sequence;
  Index grain;

  Dispatch dispatch;
  Vector<float> load;  // a Load; optional

  // Scratch, which the backward pass reads.
  Vector<std::int32_t> ends;    // [samples]: where the padding begins
  Matrix<std::int32_t> chosen;  // [tokens, choices]
  Matrix<float> shares;         // [tokens, experts + 1]: the scores over their sum, and the log-sum-exp
  Matrix<std::int32_t> counts;  // [chunks + 1, experts]
  Matrix<float> sums;           // [chunks, experts + 2]
};

// With f and p the means of a Load's counts and probabilities, the balance loss is experts * sum(f p).
struct RoutingGradient {
  Matrix<const float> d_log_weights;  // [tokens, choices]
  Matrix<const float> loads;          // [any, Load::size()]: f is their pooled one
  Index own_load;                     // the row that this router has filled
  float d_balance_loss, d_z_loss;     // the factors on the two losses, which are means over the tokens
  Tensor d_logits;                    // [tokens, experts]
  // Optional: each expert's count less their mean, times experts * `count_scale`.
  Tensor d_bias;
  float count_scale;
};

}  // namespace lockstep::ops

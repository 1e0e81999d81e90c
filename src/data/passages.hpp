#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "data/samples.hpp"

namespace lockstep::data {

// Tokens whose log-probability is wanted, and those that they follow. Neither part is empty.
struct Passage {
  std::shared_ptr<const std::vector<std::int32_t>> context;  // which a question's choices share
  std::vector<std::int32_t> continuation;
  std::vector<bool> is_scored;  // for each token of the continuation; empty if all are
  Index cut = 0;                // tokens at the start of the context that the model does not see

  // That the model is given: all but the last.
  Index length() const { return std::ssize(*context) - cut + std::ssize(continuation) - 1; }
  std::int32_t operator[](Index position) const {
    const Index beyond = cut + position - std::ssize(*context);
    return beyond < 0 ? (*context)[cut + position] : continuation[beyond];
  }
  Index targets() const {
    return is_scored.empty() ? std::ssize(continuation) : std::ranges::count(is_scored, true);
  }
};

// Passages as samples that branch: within a sample, the tokens with which several begin are there once. That
// is a question's context, and also the examples that many questions follow.
class PackedPassages final : public Samples {
 public:
  // It refers to the passages, of which none is longer than `sequence`. One that is longer than
  // `longest_shared` shares nothing.
  PackedPassages(std::span<const Passage> passages, Index sequence, Index longest_shared);

  Index count() const override { return std::ssize(firsts_) - 1; }
  void read(Index number, const Sample& sample) const override;

  // Of each passage, from the losses of all the samples' targets, in their order.
  std::vector<double> log_probabilities(std::span<const float> losses) const;

 private:
  struct Branch {
    Index passage;
    Index shared = 0;  // tokens, with the branch before it in its sample
  };

  std::span<const Passage> passages_;
  std::vector<Branch> branches_;
  std::vector<Index> firsts_;  // each sample's first branch, and then the number of all
};

}  // namespace lockstep::data

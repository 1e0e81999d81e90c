#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/random.hpp"

namespace lockstep::infer {

// The rules apply in this order, as in transformers.
struct Sampling {
  double repetition_penalty = 1;  // shrinks the logits of the ids that have occurred
  double temperature = 0;         // 0: the likeliest id
  Index top_k = 0;                // keeps this many ids; 0: all
  double top_p = 1;               // keeps the fewest that have this probability together
  std::uint64_t seed = 0;
};

// The draw for the token at a position is at(position) of this. It knows nothing of batches or of the
// prompt's place in a file.
RandomKey key_of_prompt(std::uint64_t seed, std::span<const std::int32_t> prompt);

// Picks the next token. Among equally likely ids, the lower counts as likelier.
class Sampler {
 public:
  // It never picks one of the `banned` ids.
  Sampler(Index vocabulary, std::vector<std::int32_t> banned);

  // Overwrites `logits`. Throws if they are not numbers.
  std::int32_t pick(std::span<float> logits, std::span<const std::int32_t> history, const Sampling& sampling,
                    RandomKey draw);

 private:
  struct Candidate {
    float weight;  // relative to the likeliest's
    std::int32_t id;
  };

  void penalize(std::span<float> logits, std::span<const std::int32_t> history, float penalty);
  void weigh(std::span<const float> logits, float largest, const Sampling& sampling);
  void keep_nucleus(double share);
  double total_weight() const;

  std::vector<std::int32_t> banned_;
  std::vector<Candidate> candidates_;
  std::vector<bool> penalized_;
};

}  // namespace lockstep::infer

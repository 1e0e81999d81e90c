#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "core/random.hpp"

namespace lockstep::infer {

// The logit of an id that must not come.
inline constexpr float kNever = -std::numeric_limits<float>::infinity();

// The rules apply in this order, as in transformers. Each sees the probabilities that those before it leave.
struct Sampling {
  double temperature = 0;  // 0: the likeliest id
  double top_h = 0;  // keeps the likeliest that have this share of the first 100's entropy at most; 0: all
  Index top_k = 0;   // keeps this many ids; 0: all
  double top_p = 1;  // keeps the fewest that have this probability together
  double min_p = 0;  // drops those below this share of the likeliest's probability
  double typical_p = 1;       // as top_p, beginning with those whose surprise is nearest to the entropy
  double epsilon_cutoff = 0;  // drops those below this probability
  double eta_cutoff = 0;      // likewise, with a lower bar where the entropy is high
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

  // Overwrites `logits`. Throws if they are not numbers, or leave no id.
  std::int32_t pick(std::span<float> logits, const Sampling& sampling, RandomKey draw);

 private:
  struct Candidate {
    float weight;  // relative to the likeliest's
    std::int32_t id;
  };

  void weigh(std::span<const float> logits, float largest, double temperature, Index top_k);
  void keep_entropy(double share);
  void keep_nucleus(double share);
  void keep_typical(double share);
  void drop_below(double weight);
  double total_weight() const;
  double entropy() const;

  std::vector<std::int32_t> banned_;
  std::vector<Candidate> candidates_;
};

}  // namespace lockstep::infer

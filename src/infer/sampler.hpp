#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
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
RandomKey key_of_prompt(std::uint64_t seed, std::span<const std::int32_t> prompt, Index sample);

// Of a token and of the likeliest ones in its place, as natural logarithms.
struct Logprobs {
  float chosen;
  std::vector<std::pair<std::int32_t, float>> top;
};

// Picks the next token, on one thread. Among equally likely ids, the lower counts as likelier.
//
// A vocabulary is long and few of its ids matter, so only two vector loops see all logits: one finds each
// chunk's largest, and the other, if the softmax's sum is needed, each chunk's sum.
class Sampler {
 public:
  // It never picks one of the `banned` ids.
  Sampler(Index vocabulary, std::vector<std::int32_t> banned);

  // Overwrites `logits`. Throws if they are not numbers, or leave no id.
  std::int32_t pick(std::span<float> logits, const Sampling& sampling, RandomKey draw);

  // By the softmax of all the logits as they are.
  Logprobs logprobs(std::span<const float> logits, std::int32_t chosen, Index top);

 private:
  struct Candidate {
    float weight;  // relative to the likeliest's
    std::int32_t id;
  };

  float find_maxima(std::span<const float> logits);
  double weigh_all(std::span<const float> logits, float largest, double temperature);
  std::int32_t draw_among_all(double left) const;
  void gather(std::span<const float> logits, double least);
  void gather_likeliest(std::span<const float> logits, Index count, double least);
  void keep_entropy(double share);
  void keep_nucleus(double weight);
  void sort_by_weight();
  void keep_typical(double share);
  void drop_below(double weight);
  double total_weight() const;
  double entropy() const;

  std::vector<std::int32_t> banned_;
  std::vector<float> maxima_, sums_;  // [chunks]
  std::vector<float> weights_;        // [chunks, a chunk's ids]
  std::vector<Candidate> candidates_;
};

}  // namespace lockstep::infer

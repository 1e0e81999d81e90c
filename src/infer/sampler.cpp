#include "infer/sampler.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

namespace lockstep::infer {
namespace {

constexpr Index kTopHCandidates = 100;

// An id this much less likely than the likeliest, in powers of e, is not worth its exponential: a million of
// them would be drawn once in 10^7 tokens.
constexpr float kNegligible = -30;

constexpr auto kLikelier = [](const auto& a, const auto& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
};

// Passes over NaNs. The maxima side by side become vector instructions.
float largest_of(std::span<const float> values) {
  constexpr std::size_t kWays = 16;
  std::array<float, kWays> largest{};
  largest.fill(kNever);
  for (; values.size() >= kWays; values = values.subspan(kWays)) {
    for (std::size_t way = 0; way < kWays; ++way) largest[way] = std::max(largest[way], values[way]);
  }
  for (const float value : values) largest[0] = std::max(largest[0], value);
  return std::ranges::max(largest);
}

}  // namespace

RandomKey key_of_prompt(std::uint64_t seed, std::span<const std::int32_t> prompt) {
  RandomKey key = RandomKey(seed).at("generate");
  for (const std::int32_t id : prompt) key = key.at(id);
  return key;
}

Sampler::Sampler(Index vocabulary, std::vector<std::int32_t> banned) : banned_(std::move(banned)) {
  candidates_.reserve(vocabulary);
}

std::int32_t Sampler::pick(std::span<float> logits, const Sampling& sampling, RandomKey draw) {
  for (const std::int32_t id : banned_) logits[id] = kNever;
  const float largest = largest_of(logits);
  if (!std::isfinite(largest)) {
    throw std::runtime_error(
        std::ranges::count(logits, kNever) == std::ssize(logits)
            ? "the model's generation settings forbid every token; leave one of them out with --ignore-key"
            : "the model's logits are not finite; if it overflows in fp16, use --precision bf16 or fp32");
  }
  if (sampling.temperature == 0) {
    return static_cast<std::int32_t>(std::ranges::find(logits, largest) - logits.begin());
  }

  weigh(logits, largest, sampling.temperature, sampling.top_h > 0 ? kTopHCandidates : sampling.top_k);
  if (sampling.top_h > 0) keep_entropy(sampling.top_h);
  if (sampling.top_k > 0) candidates_.resize(std::min(sampling.top_k, std::ssize(candidates_)));
  if (sampling.top_p < 1) keep_nucleus(sampling.top_p);
  if (sampling.min_p > 0) drop_below(sampling.min_p);
  if (sampling.typical_p < 1) keep_typical(sampling.typical_p);
  if (const double epsilon = sampling.epsilon_cutoff; epsilon > 0 && epsilon < 1)
    drop_below(epsilon * total_weight());
  if (const double eta = sampling.eta_cutoff; eta > 0 && eta < 1)
    drop_below(std::min(eta, std::sqrt(eta) * std::exp(-entropy())) * total_weight());
  double left = total_weight() * static_cast<double>(draw.bits() >> 11) * 0x1p-53;
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.id;
  }
  return candidates_.back().id;
}

// Leaves the top k. Until their exponentials are taken, the weights are logits less the largest.
void Sampler::weigh(std::span<const float> logits, float largest, double temperature, Index top_k) {
  const Index most = top_k > 0 ? std::min(top_k, std::ssize(logits)) : std::ssize(logits);
  float least = std::max<double>(kNegligible * temperature, std::numeric_limits<float>::lowest());
  // Whenever there are twice too many, the bar rises to the last that stays.
  const auto prune = [&] {
    std::ranges::nth_element(candidates_, candidates_.begin() + most - 1, kLikelier);
    candidates_.resize(most);
    least = candidates_.back().weight;
  };
  candidates_.clear();
  for (std::int32_t id = 0; id < std::ssize(logits); ++id) {
    if (const float weight = logits[id] - largest; weight >= least) {
      candidates_.push_back({weight, id});
      if (std::ssize(candidates_) == 2 * most) prune();
    }
  }
  if (std::ssize(candidates_) > most) prune();
  // The order that pruning leaves is the standard library's secret.
  if (top_k > 0) std::ranges::sort(candidates_, kLikelier);
  for (Candidate& candidate : candidates_) {
    candidate.weight = std::exp(static_cast<float>(candidate.weight / temperature));
  }
}

// The likeliest come first.
void Sampler::keep_entropy(double share) {
  const double total = total_weight();
  double left = share * entropy();
  const auto beyond = std::ranges::find_if(candidates_, [&](const Candidate& candidate) {
    return (left += candidate.weight / total * std::log(candidate.weight / total)) < 0;
  });
  candidates_.erase(std::max(beyond, candidates_.begin() + 1), candidates_.end());
}

void Sampler::keep_nucleus(double share) {
  const double total = total_weight();
  // All that are lighter than this weigh less together than what is to go, so they need no sorting.
  const double light = (1 - share) * total / static_cast<double>(candidates_.size());
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < light; });
  std::ranges::sort(candidates_, kLikelier);
  double sum = 0;
  const auto last = std::ranges::find_if(
      candidates_, [&](const Candidate& candidate) { return (sum += candidate.weight) >= share * total; });
  if (last != candidates_.end()) candidates_.erase(last + 1, candidates_.end());
}

void Sampler::keep_typical(double share) {
  const double total = total_weight();
  const double typical = total * std::exp(-entropy());  // the weight whose surprise is the entropy
  const auto oddness = [&](const Candidate& candidate) {
    return std::max(candidate.weight / typical, typical / candidate.weight);
  };
  std::ranges::stable_sort(candidates_, {}, oddness);
  double sum = 0;
  const auto last = std::ranges::find_if(
      candidates_, [&](const Candidate& candidate) { return (sum += candidate.weight) >= share * total; });
  if (last == candidates_.end()) return;
  candidates_.erase(std::ranges::upper_bound(candidates_, oddness(*last), {}, oddness), candidates_.end());
}

// The likeliest always stays.
void Sampler::drop_below(double weight) {
  const double bar = std::min<double>(weight, std::ranges::max(candidates_, {}, &Candidate::weight).weight);
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < bar; });
}

double Sampler::entropy() const {
  const double total = total_weight();
  double sum = 0;
  for (const Candidate& candidate : candidates_)
    sum -= candidate.weight / total * std::log(candidate.weight / total);
  return sum;
}

double Sampler::total_weight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

}  // namespace lockstep::infer

#include "infer/sampler.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace lockstep::infer {
namespace {

constexpr Index kTopHCandidates = 100;

// An id this much less likely than the likeliest, in powers of e, is not worth its exponential: a million of
// them would be drawn once in 10^7 tokens.
constexpr double kNegligible = 30;

constexpr auto kLikelier = [](const auto& a, const auto& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
};

constexpr Index kChunk = 256;

// The vectors that every processor has. A compiler left to itself makes slow code of these loops.
using Floats [[gnu::vector_size(16)]] = float;
using Words [[gnu::vector_size(16)]] = std::uint32_t;
constexpr Index kLanes = 4;

Floats load(const float* from) { return Floats{from[0], from[1], from[2], from[3]}; }

// Passes over a NaN in `b`.
constexpr auto kLarger = [](auto a, auto b) { return a < b ? b : a; };

// Calls work(number, kChunk logits). The last chunk is filled with ids that never come.
template <class Work>
void for_each_chunk(std::span<const float> logits, const Work& work) {
  const Index whole = std::ssize(logits) / kChunk;
  for (Index chunk = 0; chunk < whole; ++chunk) work(chunk, &logits[chunk * kChunk]);
  if (std::ssize(logits) == whole * kChunk) return;
  std::array<float, kChunk> last{};
  std::fill(std::ranges::copy(logits.subspan(whole * kChunk), last.begin()).out, last.end(), kNever);
  work(whole, last.data());
}

template <class Join>
float reduce_chunk(const float* values, float none, const Join& join) {
  Floats a = Floats{} + none, b = a, c = a, d = a;
  for (const float* at = values; at < values + kChunk; at += 4 * kLanes) {
    a = join(a, load(at));
    b = join(b, load(at + kLanes));
    c = join(c, load(at + 2 * kLanes));
    d = join(d, load(at + 3 * kLanes));
  }
  const Floats all = join(join(a, b), join(c, d));
  return join(join(all[0], all[1]), join(all[2], all[3]));
}

// 2^x for x <= 0, to 3e-7 of its value. It is 0 from -127 down, and for a NaN.
Floats power_of_two(Floats x) {
  x = kLarger(Floats{} - 127, x);
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits beside the exponent's bias.
  constexpr float kShifter = 0x1.8p23F + 127;
  const Floats shifted = x + kShifter;
  const Floats f = x - (shifted - kShifter);
  Floats power = (0.00132647273F * f + 0.00967151299F) * f + 0.0555073358F;
  power = ((power * f + 0.240222424F) * f + 0.693147004F) * f + 1;
  return power * std::bit_cast<Floats>(std::bit_cast<Words>(shifted) << 23);
}

bool cuts_nothing(const Sampling& sampling) {
  return sampling.top_p == 1 && sampling.min_p == 0 && sampling.typical_p == 1 &&
         sampling.epsilon_cutoff == 0 && sampling.eta_cutoff == 0;
}

}  // namespace

RandomKey key_of_prompt(std::uint64_t seed, std::span<const std::int32_t> prompt, Index sample) {
  RandomKey key = RandomKey(seed).at("generate");
  for (const std::int32_t id : prompt) key = key.at(id);
  return sample == 0 ? key : key.at("sample").at(sample);
}

Sampler::Sampler(Index vocabulary, std::vector<std::int32_t> banned)
    : banned_(std::move(banned)),
      maxima_(ceil_div(vocabulary, kChunk)),
      sums_(maxima_.size()),
      weights_(round_up(vocabulary, kChunk)) {}

std::int32_t Sampler::pick(std::span<float> logits, const Sampling& sampling, RandomKey draw) {
  for (const std::int32_t id : banned_) logits[id] = kNever;
  const float largest = find_maxima(logits);
  const double temperature = sampling.temperature;
  if (temperature == 0) {
    gather(logits, largest);
    return candidates_.front().id;
  }

  const double uniform = static_cast<double>(draw.bits() >> 11) * 0x1p-53;
  double total = 0;
  if (sampling.top_h > 0 || sampling.top_k > 0) {
    gather_likeliest(logits, sampling.top_h > 0 ? kTopHCandidates : sampling.top_k,
                     largest - kNegligible * temperature);
    for (Candidate& candidate : candidates_)
      candidate.weight = std::exp(static_cast<float>((candidate.weight - largest) / temperature));
    if (sampling.top_h > 0) keep_entropy(sampling.top_h);
    if (sampling.top_k > 0) candidates_.resize(std::min(sampling.top_k, std::ssize(candidates_)));
    total = total_weight();
  } else {
    total = weigh_all(logits, largest, temperature);
    if (cuts_nothing(sampling)) return draw_among_all(uniform * total);
    // Only as far down as top-p or min-p can reach.
    for (const double depth : {4.0, 8.0, 12.0, kNegligible}) {
      gather(logits, largest - depth * temperature);
      for (Candidate& candidate : candidates_) candidate.weight = weights_[candidate.id];
      if (sampling.top_p < 1 ? total_weight() >= sampling.top_p * total : std::exp(-depth) < sampling.min_p)
        break;
    }
  }
  if (sampling.top_p < 1) keep_nucleus(sampling.top_p * total);
  if (sampling.min_p > 0) drop_below(sampling.min_p);
  if (sampling.typical_p < 1) keep_typical(sampling.typical_p);
  if (const double epsilon = sampling.epsilon_cutoff; epsilon > 0 && epsilon < 1)
    drop_below(epsilon * total_weight());
  if (const double eta = sampling.eta_cutoff; eta > 0 && eta < 1)
    drop_below(std::min(eta, std::sqrt(eta) * std::exp(-entropy())) * total_weight());
  double left = uniform * total_weight();
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.id;
  }
  return candidates_.back().id;
}

Logprobs Sampler::logprobs(std::span<const float> logits, std::int32_t chosen, Index top) {
  const float largest = find_maxima(logits);
  const double log_sum = largest + std::log(weigh_all(logits, largest, /*temperature=*/1));
  Logprobs result{static_cast<float>(logits[chosen] - log_sum)};
  if (top == 0) return result;
  gather_likeliest(logits, top, kNever);
  for (const auto [logit, id] : candidates_) result.top.emplace_back(id, static_cast<float>(logit - log_sum));
  return result;
}

// Returns the largest logit of all. It passes over NaNs.
float Sampler::find_maxima(std::span<const float> logits) {
  for_each_chunk(logits, [&](Index chunk, const float* values) {
    maxima_[chunk] = reduce_chunk(values, kNever, kLarger);
  });
  const float largest = std::ranges::max(maxima_);
  if (std::isfinite(largest)) return largest;
  throw std::runtime_error(
      std::ranges::count(logits, kNever) == std::ssize(logits)
          ? "the model's generation settings forbid every token; leave one of them out with --ignore-key"
          : "the model's logits are not finite; if it overflows in fp16, use --precision bf16 or fp32");
}

// Returns the sum of the weights.
double Sampler::weigh_all(std::span<const float> logits, float largest, double temperature) {
  const auto scale = static_cast<float>(
      std::min<double>(std::numbers::log2e / temperature, std::numeric_limits<float>::max()));
  for_each_chunk(logits, [&](Index chunk, const float* values) {
    float* const weights = &weights_[chunk * kChunk];
    for (Index i = 0; i < kChunk; i += kLanes) {
      const Floats some = power_of_two((load(values + i) - largest) * scale);
      std::memcpy(weights + i, &some, sizeof(some));
    }
    sums_[chunk] = reduce_chunk(weights, 0, std::plus());
  });
  return std::accumulate(sums_.begin(), sums_.end(), 0.0);
}

std::int32_t Sampler::draw_among_all(double left) const {
  // Whatever rounding leaves over goes to the last that has a weight.
  const auto walk = [&left](const float* weights, Index count) {
    Index last = 0;
    for (Index at = 0; at < count; ++at) {
      if (left < weights[at]) return at;
      if (weights[at] > 0) last = at;
      left -= weights[at];
    }
    left += weights[last];
    return last;
  };
  const Index first = walk(sums_.data(), std::ssize(sums_)) * kChunk;
  return static_cast<std::int32_t>(first + walk(&weights_[first], kChunk));
}

// The candidates become the ids whose logits reach `least`, in their order, and with those for weights.
void Sampler::gather(std::span<const float> logits, double least) {
  const auto bar = static_cast<float>(std::max<double>(least, std::numeric_limits<float>::lowest()));
  candidates_.clear();
  std::array<Candidate, kChunk> found{};
  for (Index chunk = 0; chunk < std::ssize(maxima_); ++chunk) {
    if (maxima_[chunk] < bar) continue;
    const Range ids = piece_of(std::ssize(logits), kChunk, chunk);
    // Without a branch, which no processor could predict.
    Index count = 0;
    for (Index id = ids.begin; id < ids.end; ++id) {
      found[count] = {logits[id], static_cast<std::int32_t>(id)};
      count += logits[id] >= bar ? 1 : 0;
    }
    candidates_.insert(candidates_.end(), found.begin(), found.begin() + count);
  }
}

// The same for at most `count` of them, the likeliest first.
void Sampler::gather_likeliest(std::span<const float> logits, Index count, double least) {
  if (count <= std::ssize(maxima_)) {
    std::vector<float> maxima = maxima_;
    std::ranges::nth_element(maxima, maxima.begin() + count - 1, std::greater());
    least = std::max<double>(least, maxima[count - 1]);
  }
  gather(logits, least);
  const auto end = candidates_.begin() + std::min(count, std::ssize(candidates_));
  std::ranges::partial_sort(candidates_, end, kLikelier);
  candidates_.erase(end, candidates_.end());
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

// Keeps the fewest that have this weight together.
void Sampler::keep_nucleus(double weight) {
  // All that are lighter than this weigh less together than what is to go, so they need no sorting.
  const double light = (total_weight() - weight) / static_cast<double>(candidates_.size());
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < light; });
  sort_by_weight();
  double sum = 0;
  const auto last = std::ranges::find_if(
      candidates_, [&](const Candidate& candidate) { return (sum += candidate.weight) >= weight; });
  if (last != candidates_.end()) candidates_.erase(last + 1, candidates_.end());
}

// The likeliest first, and equal ones as they were. A nucleus may have tens of thousands, so this is a radix
// sort: the bits of floats that are not negative are in the order of their values.
void Sampler::sort_by_weight() {
  std::vector<Candidate> sorted(candidates_.size());
  for (const int shift : {0, 8, 16, 24}) {
    const auto digit = [&](const Candidate& each) {
      return ~std::bit_cast<std::uint32_t>(each.weight) >> shift & 255;
    };
    std::array<std::uint32_t, 256> places{};
    for (const Candidate& candidate : candidates_) ++places[digit(candidate)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (const Candidate& candidate : candidates_) sorted[places[digit(candidate)]++] = candidate;
    candidates_.swap(sorted);
  }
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

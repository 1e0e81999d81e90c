#include "infer/logit_rules.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "infer/request.hpp"

namespace lockstep::infer {
namespace {

using IdSpan = std::span<const std::int32_t>;

// Whether the last id of `sequence` would complete it.
bool would_complete(IdSpan ids, IdSpan sequence) {
  const IdSpan before = sequence.first(sequence.size() - 1);
  return before.size() <= ids.size() && std::ranges::equal(before, ids.last(before.size()));
}

// Once for each id, however often it occurs.
void penalize(IdSpan ids, double penalty, std::span<float> logits) {
  if (penalty == 1) return;
  const auto factor = static_cast<float>(penalty);
  std::vector<float> penalized;
  penalized.reserve(ids.size());
  for (const std::int32_t id : ids)
    penalized.push_back(logits[id] < 0 ? logits[id] * factor : logits[id] / factor);
  for (std::size_t at = 0; at < ids.size(); ++at) logits[ids[at]] = penalized[at];
}

void ban(IdSpan banned, std::span<float> logits) {
  for (const std::int32_t id : banned) logits[id] = kNever;
}

void ban_ngrams_of(IdSpan source, Index size, IdSpan ids, std::span<float> logits) {
  for (Index first = 0; size > 0 && first + size <= std::ssize(source); ++first) {
    const IdSpan ngram = source.subspan(first, size);
    if (would_complete(ids, ngram)) logits[ngram.back()] = kNever;
  }
}

void force(IdSpan forced, std::span<float> logits) {
  if (forced.empty()) return;
  std::ranges::fill(logits, kNever);
  for (const std::int32_t id : forced) logits[id] = 0;
}

void favour(IdSpan favoured, double factor, std::span<float> logits) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (const std::int32_t id : favoured) {
    if (!std::isfinite(logits[id])) continue;
    const double gain = std::abs(logits[id]) * (std::min(factor, kLargest) - 1);
    logits[id] = static_cast<float>(std::clamp(logits[id] + gain, -kLargest, kLargest));
  }
}

}  // namespace

void apply_rules(const Request& request, IdSpan ids, std::span<float> logits) {
  if (!request.rules) return penalize(ids, request.repetition_penalty, logits);
  const LogitRules& rules = *request.rules;
  const Index made = std::ssize(ids) - std::ssize(request.prompt);

  for (const auto& [sequence, bias] : rules.sequence_bias) {
    if (would_complete(ids, sequence)) logits[sequence.back()] += bias;
  }
  penalize(request.prompt, 1 / rules.encoder_repetition_penalty, logits);
  penalize(ids, request.repetition_penalty, logits);
  ban_ngrams_of(ids, rules.no_repeat_ngram_size, ids, logits);
  ban_ngrams_of(request.prompt, rules.encoder_no_repeat_ngram_size, ids, logits);
  for (const Ids& word : rules.bad_words) {
    const bool is_stop = word.size() == 1 && std::ranges::count(request.stop_ids, word.front()) > 0;
    if (!is_stop && would_complete(ids, word)) logits[word.back()] = kNever;
  }
  if (std::ssize(ids) < rules.min_length || made < rules.min_new_tokens) ban(request.stop_ids, logits);
  const bool is_second = ids.size() == 1;
  if (is_second) force(rules.forced_bos, logits);
  if (made == request.tokens - 1) force(rules.forced_eos, logits);
  if (rules.decay_factor != 1 && made > rules.decay_start)
    favour(request.stop_ids, std::pow(rules.decay_factor, made - rules.decay_start), logits);
  ban(rules.suppress, logits);
  const bool began_forced = request.prompt.size() == 1 && !rules.forced_bos.empty();
  if (made == (began_forced ? 1 : 0)) ban(rules.begin_suppress, logits);
}

}  // namespace lockstep::infer

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/index.hpp"

namespace lockstep::infer {

using Ids = std::vector<std::int32_t>;

// Added to the logit of the last id, where the text ends with the others.
struct SequenceBias {
  Ids ids;
  float bias = 0;
};

// The logits processors of transformers that apply whether or not it samples, by its names. The "encoder" is
// the prompt, and a length counts the prompt too. Every id is within the model's vocabulary.
struct LogitRules {
  std::vector<SequenceBias> sequence_bias;
  double encoder_repetition_penalty = 1;  // above 1, favours the prompt's ids
  Index no_repeat_ngram_size = 0;
  Index encoder_no_repeat_ngram_size = 0;
  std::vector<Ids> bad_words;
  Index min_length = 0;  // before a stop id
  Index min_new_tokens = 0;
  Ids forced_bos;         // follows a prompt of one token
  Ids forced_eos;         // is the last of Request::tokens
  Index decay_start = 0;  // after this many new tokens, each makes the stop ids likelier by the factor
  double decay_factor = 1;
  Ids suppress;
  Ids begin_suppress;
};

struct Request;

// Applies the request's rules and its repetition penalty, in transformers' order. `ids` are the prompt's and
// the reply's so far.
void apply_rules(const Request& request, std::span<const std::int32_t> ids, std::span<float> logits);

}  // namespace lockstep::infer

#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "infer/logit_rules.hpp"
#include "infer/sampler.hpp"

namespace lockstep::infer {

// One text to continue. Its reply depends on nothing else but the model.
struct Request {
  std::vector<std::int32_t> prompt;  // at least one id, and within the context
  Index tokens = 0;                  // the most to add; at least 1
  Sampling sampling;
  double repetition_penalty = 1;            // shrinks the logits of the ids that have occurred
  std::shared_ptr<const LogitRules> rules;  // may be null
  std::vector<std::int32_t> stop_ids;       // each once, and within the vocabulary
  std::vector<std::string> stop_texts;      // none empty
  // transformers' stop_strings: they may begin in the prompt, and the token that completes one is shown.
  std::vector<std::string> last_texts;
  Index sample = 0;               // which of the prompt's
  std::optional<Index> logprobs;  // the reply has them, with this many of the likeliest in each place

  // That it can take in a cache. The last token never goes through the model.
  Index positions(Index context) const { return std::min(std::ssize(prompt) + tokens - 1, context); }
};

enum class Ending { stop, length, context, interrupted, error };

struct Reply {
  std::vector<std::int32_t> ids;  // with those that stopped it
  std::string text;               // without them
  Ending ending{};
  std::vector<Logprobs> logprobs;  // for each id, if they were asked for
};

}  // namespace lockstep::infer

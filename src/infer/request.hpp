#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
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
  std::string label;  // the user's name for it, as JSON; may be empty
  // For a lone request: the prompt's first ids that the decoder has from the one before. Never the last.
  Index cached = 0;

  // That it can take in a cache. The last token never goes through the model.
  Index positions(Index context) const { return std::min(std::ssize(prompt) + tokens - 1, context); }
};

enum class Ending { stop, length, context, interrupted };

struct Reply {
  std::vector<std::int32_t> ids;  // with those that stopped it
  std::string text;               // without them
  Ending ending{};
  Index cached = 0;  // of the prompt's ids and these, those that have gone through the model
};

}  // namespace lockstep::infer

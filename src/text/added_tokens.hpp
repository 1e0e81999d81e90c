#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/vocabulary.hpp"

namespace lockstep::text {

// Completes the "added_tokens" of a tokenizer.json with those that transformers adds on loading it: the
// tokens that `config` (tokenizer_config.json) lists or names, and those of `older` (added_tokens.json).
// Throws InputError where a file gives a token another id than transformers would.
void gather_added_tokens(nlohmann::json& file, const Vocabulary& vocabulary, const nlohmann::json& config,
                         const nlohmann::json& older);

}  // namespace lockstep::text

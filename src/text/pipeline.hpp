#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "text/definition.hpp"

namespace lockstep::text {

// The steps of a part of tokenizer.json that is absent, a single step, or a Sequence with them under `list`.
std::vector<nlohmann::json> steps_of(const nlohmann::json& part, const char* list);

// Reads all of tokenizer.json but its tokens and merges: the model's options, the normalizer, the
// pre-tokenizer, the post-processor and the decoder. Throws InputError for what is not supported, naming it.
void read_pipeline(const nlohmann::json& file, Definition& definition);

}  // namespace lockstep::text

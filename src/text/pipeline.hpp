#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/definition.hpp"

namespace lockstep::text {

// Reads what tokenizer.json says is done before and after the merges: the normalizer, the pre-tokenizer and
// the post-processor. Throws InputError for any step or option that is not ours, naming it.
void read_pipeline(const nlohmann::json& file, Definition& definition);

}  // namespace lockstep::text

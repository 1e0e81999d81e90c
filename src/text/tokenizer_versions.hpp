#pragma once

#include <nlohmann/json_fwd.hpp>

namespace lockstep::text {

// The tokenizers library writes tokenizer.json of version 2.0 since its release 1.0. Lockstep records and
// exports version 1.0, which every release reads. This rewrites the settings of a Description so, and throws
// InputError for a version or a step that it cannot.
void convert_to_version_1(nlohmann::json& settings);

// A post-processor that puts these ids around a text. `file` has them as added tokens.
nlohmann::json template_processor(const nlohmann::json& before, const nlohmann::json& after,
                                  const nlohmann::json& file);

}  // namespace lockstep::text

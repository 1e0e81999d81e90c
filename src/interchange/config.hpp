#pragma once

#include <string>
#include <string_view>

#include "core/precision.hpp"
#include "input/model_shape.hpp"
#include "interchange/json_file.hpp"

// config.json, in both directions. What one side cannot compute exactly is refused by name, with an
// InputError.
namespace lockstep::interchange {

enum class Architecture { gpt2, llama, qwen2 };

// As in "model_type".
std::string_view name_of(Architecture architecture);

// The one that computes what these settings do.
Architecture architecture_of(const model::Settings& settings);

input::ModelShape read_config(const JsonObject& config, const std::string& source);

// In the spelling that transformers 4 and 5 both read.
nlohmann::json write_config(const model::Settings& settings, Precision precision);

}  // namespace lockstep::interchange

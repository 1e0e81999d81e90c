#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/precision.hpp"
#include "input/model_shape.hpp"
#include "interchange/json_file.hpp"
#include "model/family.hpp"

// config.json, in both directions. What one side cannot compute exactly is refused by name, with an
// InputError.
namespace lockstep::interchange {

input::ModelShape read_config(const JsonObject& config, const std::string& source);

struct WrittenConfig {
  const model::Family* family;  // whose architecture it is
  nlohmann::json members;       // in the spelling that transformers 4 and 5 both read
};

// As the model's own family. Where its keys make a model of another family, as that. Either way, reading the
// result gives the same keys.
WrittenConfig write_config(const input::ModelShape& shape, Precision precision);

// A key by which the same weights compute something else in the two, with both its values.
std::optional<std::string> find_differing_key(const input::ModelShape& one, const input::ModelShape& other);

}  // namespace lockstep::interchange

#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace lockstep::data {

// Parses JSON that users wrote. Throws InputError, to which the caller adds the place and the remedy.
nlohmann::json parse_json(std::string text);

}  // namespace lockstep::data

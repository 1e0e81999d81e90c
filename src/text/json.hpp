#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace lockstep::text {

// Parses JSON that users wrote. Throws InputError, to which the caller adds the place and the remedy.
nlohmann::json parse_json(std::string text);

}  // namespace lockstep::text

#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace lockstep::data {

// Parses JSON that users wrote. Throws InputError, to which the caller adds the place and the remedy.
nlohmann::json parse_json(std::string_view text);

}  // namespace lockstep::data

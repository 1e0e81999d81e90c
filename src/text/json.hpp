#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>

namespace lockstep::text {

// Parses JSON that users wrote, with Python's NaN as null and its Infinity as 1e308.
// Throws InputError, to which the caller adds the place and the remedy.
nlohmann::json parse_json(std::string text);

// Null if `object` lacks the key, or is no object.
const nlohmann::json& member(const nlohmann::json& object, const char* key);

// For a message: as JSON, short, and without control characters.
std::string excerpt(const nlohmann::json& value, std::size_t longest = 100);

}  // namespace lockstep::text

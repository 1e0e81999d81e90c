#pragma once

#include <cstddef>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace lockstep::text {

// Parses JSON that users wrote, with Python's NaN as null, its Infinity as 1e308, and the escape of half a
// character as U+FFFD. Throws InputError, to which the caller adds the place and the remedy.
nlohmann::json parse_json(std::string text);

struct ParsedRecord {
  nlohmann::ordered_json value;
  bool had_half_a_character = false;
};

// The same for a row of data, whose keys keep their order. The value of a key that `keeps` does not accept
// takes no memory: it becomes true, or null if it is null or empty.
ParsedRecord parse_record(std::string_view text, const std::function<bool(std::string_view key)>& keeps = {});

// Null if `object` lacks the key, or is no object.
const nlohmann::json& member(const nlohmann::json& object, const char* key);

// For a message: as JSON, short, and without control characters.
std::string excerpt(const nlohmann::json& value, std::size_t longest = 100);

}  // namespace lockstep::text

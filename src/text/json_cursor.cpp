#include "text/json_cursor.hpp"

#include <unicode/utf16.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "core/error.hpp"
#include "text/encoding.hpp"
#include "text/json.hpp"

namespace lockstep::text {

std::string_view JsonCursor::take_string(std::string& storage) {
  expect('"');
  storage.clear();
  for (const std::size_t begin = at_;; take_escape(storage)) {
    const std::string_view rest = text_.substr(at_);
    const auto* const end = std::ranges::find_if(
        rest, [](unsigned char byte) { return byte == '"' || byte == '\\' || byte < ' '; });
    if (end == rest.end() || (*end != '"' && *end != '\\')) refuse();
    const std::string_view plain(rest.begin(), end);
    const bool is_all = at_ == begin && *end == '"';
    at_ += plain.size() + 1;
    if (is_all) return plain;
    storage += plain;
    if (*end == '"') return storage;
  }
}

// After its backslash.
void JsonCursor::take_escape(std::string& storage) {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  if (at_ == text_.size()) refuse();
  if (const std::size_t which = kLetters.find(text_[at_]); which != std::string_view::npos) {
    storage += "\"\\/\b\f\n\r\t"[which];
    ++at_;
    return;
  }
  const auto take_unit = [&](std::string_view start) {
    const std::string_view digits = text_.substr(std::min(at_ + start.size(), text_.size()), 4);
    unsigned unit = 0;
    if (!text_.substr(at_).starts_with(start) ||
        std::from_chars(digits.begin(), digits.end(), unit, 16).ptr != digits.begin() + 4)
      refuse();
    at_ += start.size() + 4;
    return unit;
  };
  const unsigned unit = take_unit("u");
  const unsigned trail = U16_IS_LEAD(unit) ? take_unit("\\u") : 0;
  if (U16_IS_SURROGATE(unit) && !U16_IS_TRAIL(trail)) refuse();
  append_character(storage, trail == 0 ? unit : U16_GET_SUPPLEMENTARY(unit, trail));
}

nlohmann::json JsonCursor::take_value() {
  const std::string_view value = skip_value();
  const char* const end = value.data() + value.size();
  std::uint64_t number = 0;
  const auto [stop, error] = std::from_chars(value.data(), end, number);
  if (error == std::errc() && stop == end && !value.starts_with('0')) return number;
  return parse(value);
}

std::string_view JsonCursor::skip_value(int depth) {
  constexpr int kDeepest = 256;
  const char first = peek();
  const std::size_t begin = at_;
  if (first == '"') {
    std::string storage;
    take_string(storage);
  } else if (first != '{' && first != '[') {
    const auto ends_word = [](unsigned char byte) {
      return byte <= ' ' || byte == ',' || byte == ']' || byte == '}';
    };
    while (at_ < text_.size() && !ends_word(text_[at_])) ++at_;
    if (at_ == begin) refuse();
  } else if (depth == kDeepest) {
    refuse();
  } else if (first == '{') {
    for_each_member([&](std::string_view /*key*/) { skip_value(depth + 1); });
  } else {
    for_each_element([&] { skip_value(depth + 1); });
  }
  return text_.substr(begin, at_ - begin);
}

void JsonCursor::expect_end() {
  peek();
  if (at_ < text_.size()) refuse();
}

nlohmann::json JsonCursor::parse(std::string_view value) const {
  nlohmann::json parsed = nlohmann::json::parse(value, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) refuse();
  return parsed;
}

void JsonCursor::refuse() const {
  parse_json(std::string(text_));
  throw InputError("invalid JSON (NaN, Infinity, half a character, or a value of the wrong type)");
}

}  // namespace lockstep::text

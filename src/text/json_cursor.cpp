#include "text/json_cursor.hpp"

#include <charconv>
#include <cstdint>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::text {

std::string_view JsonCursor::take_string(std::string& storage) {
  expect('"');
  const std::string_view text = text_;
  const std::size_t begin = at_;
  bool has_escapes = false;
  std::size_t end = begin;
  for (; end < text.size() && text[end] != '"'; ++end) {
    if (static_cast<unsigned char>(text[end]) < ' ') refuse();
    if (text[end] != '\\') continue;
    has_escapes = true;
    ++end;
  }
  if (end >= text.size()) refuse();
  at_ = end + 1;
  if (!has_escapes) return text.substr(begin, end - begin);
  storage = parse(text.substr(begin - 1, end - begin + 2)).get<std::string>();
  return storage;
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

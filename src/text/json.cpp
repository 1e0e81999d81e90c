#include "text/json.hpp"

#include <fmt/core.h>

#include <string_view>

#include "core/error.hpp"

namespace lockstep::text {
namespace {

constexpr int kDeepestNesting = 256;

// Limits the nesting, and turns NaN and Infinity, which Python writes and JSON lacks, into zeros.
void make_parsable(std::string& text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kDeepestNesting)
        throw InputError(fmt::format("JSON nested over {} deep", kDeepestNesting));
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == 'N' || letter == 'I') {
      const std::string_view word = letter == 'N' ? "NaN" : "Infinity";
      if (text.compare(at, word.size(), word) == 0) text.replace(at, word.size(), "0       ", word.size());
    }
  }
}

// The library's message without its code, its place and its quotation of the input, which can be huge.
std::string_view reason(std::string_view message) {
  message = message.substr(0, message.find("; last read"));
  const std::size_t dash = message.find(" - ");
  return dash == std::string_view::npos ? message : message.substr(dash + 3);
}

}  // namespace

nlohmann::json parse_json(std::string text) {
  // The library would take it for the end, and drop what follows.
  if (const std::size_t zero = text.find('\0'); zero != std::string::npos) {
    throw InputError(fmt::format("invalid JSON at byte {} (a zero byte)", zero + 1));
  }
  make_parsable(text);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    throw InputError(fmt::format("invalid JSON at byte {} ({})", error.byte, reason(error.what())));
  } catch (const nlohmann::json::out_of_range&) {
    throw InputError("a JSON number beyond 1e308");
  }
}

const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string excerpt(const nlohmann::json& value, std::size_t longest) {
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

}  // namespace lockstep::text

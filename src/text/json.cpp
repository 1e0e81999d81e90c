#include "text/json.hpp"

#include <fmt/core.h>

#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace lockstep::text {
namespace {

constexpr int kDeepestNesting = 256;
constexpr std::string_view kNan = "NaN";

// Limits the nesting. Python writes two words that JSON lacks: Infinity becomes a number as good as that, and
// the places of NaN are returned.
std::vector<std::size_t> make_parsable(std::string& text) {
  constexpr std::string_view kInfinity = "Infinity";
  std::vector<std::size_t> nans;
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
    } else if (letter == 'N' && text.compare(at, kNan.size(), kNan) == 0) {
      nans.push_back(at);
    } else if (letter == 'I' && text.compare(at, kInfinity.size(), kInfinity) == 0) {
      text.replace(at, kInfinity.size(), "1e308   ");
    }
  }
  return nans;
}

// Tables write NaN for a missing value. Each makes the text a byte longer.
std::string with_nulls(std::string_view text, const std::vector<std::size_t>& nans) {
  std::string result;
  std::size_t copied = 0;
  for (const std::size_t nan : nans) {
    result.append(text.substr(copied, nan - copied)).append("null");
    copied = nan + kNan.size();
  }
  return result.append(text.substr(copied));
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
  const std::vector<std::size_t> nans = make_parsable(text);
  if (!nans.empty()) text = with_nulls(text, nans);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    std::size_t byte = error.byte;
    for (const std::size_t nan : nans) byte -= nan + kNan.size() < byte ? 1 : 0;
    throw InputError(fmt::format("invalid JSON at byte {} ({})", byte, reason(error.what())));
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

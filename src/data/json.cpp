#include "data/json.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

constexpr int kDeepestNesting = 256;

// The library's message without its code, its place and its quotation of the input, which can be huge.
std::string_view reason(std::string_view message) {
  message = message.substr(0, message.find("; last read"));
  const std::size_t dash = message.find(" - ");
  return dash == std::string_view::npos ? message : message.substr(dash + 3);
}

}  // namespace

nlohmann::json parse_json(std::string_view text) {
  using nlohmann::json;
  const auto limit_nesting = [](int depth, json::parse_event_t /*event*/, const json& /*value*/) {
    if (depth > kDeepestNesting) {
      throw InputError(fmt::format("JSON nested more than {} deep", kDeepestNesting));
    }
    return true;
  };
  try {
    return json::parse(text, limit_nesting);
  } catch (const json::parse_error& error) {
    throw InputError(fmt::format("invalid JSON at byte {} ({})", error.byte, reason(error.what())));
  } catch (const json::out_of_range&) {
    throw InputError("a JSON number beyond 1e308");
  }
}

}  // namespace lockstep::data

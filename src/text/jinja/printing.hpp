#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.hpp"

// From values to text, as Python does it. An escape keeps the origin of the character that it stands for.
namespace lockstep::text::jinja {

// str(value), which is empty for an undefined value.
Value to_text(Value value);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};

String to_json(const Value& value, const JsonStyle& style = {});

// format % values, with %s, %r, %d and %%.
String format_with_percent(const String& format, const Value& values);

}  // namespace lockstep::text::jinja

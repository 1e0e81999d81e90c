#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "core/index.hpp"

namespace lockstep::batch {

// Nothing unless the variable is set, and to a whole number.
inline std::optional<Index> number_in_environment(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = value == nullptr ? "" : value;
  Index number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace lockstep::batch

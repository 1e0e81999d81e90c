#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "records/source.hpp"
#include "records/window.hpp"

// Tells from a file's beginning whether it is JSON, and where its records are.
namespace lockstep::records {

// Whether a file that does not say so by its name holds JSON records, and not prose with brackets.
bool looks_like_json(std::string_view start);

struct JsonLayout {
  Container container = Container::json_lines;
  // For an object that wraps the array, as in {"version": 2, "data": [...]}: the array's key and place, and
  // the keys before it.
  std::string wrapping_key;
  std::size_t array = 0;
  std::vector<std::string> other_keys;
};

// Throws InputError for a table that pandas has written as one object.
JsonLayout find_json_layout(const Window& window, const Options& options);

}  // namespace lockstep::records

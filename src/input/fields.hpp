#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace lockstep::input {

// A key's type and range, bound to the member of the settings that it fills.
struct Field {
  // For the manual, such as "1 to 1024".
  std::string accepts;
  // Stores the value, and returns its one canonical spelling. Throws BadValue.
  std::function<std::string(std::string_view)> assign;
  // Its blanks, # and ; are part of the value.
  bool is_path = false;
};

using Words = std::vector<std::string_view>;

// Ranges include both ends.
Field count(Index& target, Index least, Index most);
Field count(std::optional<Index>& target, Index least, Index most);
Field real(double& target, double least, double most);
Field real(std::optional<double>& target, double least, double most);
// As many as `length` allows, separated by commas or blanks. An empty list is spelled "none".
Field counts(std::vector<Index>& target, Range length, Index least, Index most);
Field reals(std::vector<double>& target, Range length, double least, double most);
Field flag(bool& target);
Field duration(double& target);                          // may be 0
Field duration(std::optional<double>& target);           // if given, is not 0
Field duration_or_never(std::optional<double>& target);  // may be 0
Field split(std::array<double, 3>& target);
Field path(std::string& target);
Field paths(std::vector<std::string>& target);
Field key_names(std::vector<std::string>& target);
Field patterns(std::vector<std::string>& target);
// PATTERN=NUMBER, separated by commas.
Field reals_by_pattern(std::vector<std::pair<std::string, double>>& target, double least, double most);

// One of `words`; `store` gets its position.
Field one_of(Words words, std::function<void(std::size_t)> store);
Field word(std::string& target, const Words& words);

// `words` are in the order of the enumerators.
template <class Enum>
Field choice(Enum& target, Words words) {
  return one_of(std::move(words), [&target](std::size_t position) { target = static_cast<Enum>(position); });
}

}  // namespace lockstep::input

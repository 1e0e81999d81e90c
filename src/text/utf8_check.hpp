#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>
#include <string_view>

#include "core/index.hpp"

namespace lockstep::text {

// Finds the first line of a text, given in pieces, that is in a legacy encoding such as Latin-1.
class Utf8Check {
 public:
  void add(std::string_view piece) {
    for (std::size_t at = 0; at < piece.size() && !failed_; ++at) {
      // 0: ASCII, 1: a continuation, 2 to 4: the start of a character of that many bytes.
      const int ones = std::countl_one(static_cast<unsigned char>(piece[at]));
      failed_ = ones > 4 || (ones == 1) != (continuations_ > 0);
      continuations_ = ones == 1 ? continuations_ - 1 : std::max(ones - 1, 0);
      if (piece[at] == '\n' && !failed_) ++line_;
    }
  }

  std::optional<Index> first_bad_line() const { return failed_ ? std::optional(line_) : std::nullopt; }

 private:
  Index line_ = 1;
  int continuations_ = 0;  // that the current character still needs
  bool failed_ = false;
};

}  // namespace lockstep::text

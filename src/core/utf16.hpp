#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/utf8.hpp"

namespace lockstep {

// Turns UTF-16 into UTF-8, a piece at a time. Half a character in the midst of it becomes U+FFFD.
class Utf16Decoder {
 public:
  explicit Utf16Decoder(bool big_endian) : high_byte_(big_endian ? 0 : 1) {}

  // Only the last piece may have an odd length.
  std::string decode(std::string_view bytes) {
    const auto byte = [&](std::size_t at) { return char32_t{static_cast<unsigned char>(bytes[at])}; };
    damaged_ |= bytes.size() % 2 != 0;
    std::string text;
    for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
      const char32_t unit = byte(at + high_byte_) << 8 | byte(at + 1 - high_byte_);
      const char32_t high = std::exchange(high_surrogate_, (unit & 0xfc00) == 0xd800 ? unit : 0);
      const bool is_low = (unit & 0xfc00) == 0xdc00;
      if ((high != 0) != is_low) {
        damaged_ = true;
        append_utf8(text, 0xfffd);
      }
      if (is_low && high != 0) append_utf8(text, 0x10000 + ((high & 0x3ff) << 10 | (unit & 0x3ff)));
      if (!is_low && high_surrogate_ == 0) append_utf8(text, unit);
    }
    return text;
  }

  // Whether the pieces so far had half a character, or end in one though they are all.
  bool is_damaged(bool at_end) const { return damaged_ || (at_end && high_surrogate_ != 0); }

 private:
  std::size_t high_byte_;
  char32_t high_surrogate_ = 0;
  bool damaged_ = false;
};

}  // namespace lockstep

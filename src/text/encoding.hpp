#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "core/index.hpp"

struct UConverter;

// The one place where bytes become text: UTF-8 with LF line ends, and without a byte-order mark.
namespace lockstep::text {

// Marks the place of bytes that the encoding does not have. UTF-8 never holds it.
constexpr char kInvalidByte = '\xff';

// Converts a file a piece at a time. A piece may end anywhere, and the text ends with a whole character.
class Transcoder {
 public:
  // A byte-order mark at the file's `start` decides, or else `encoding`; empty means UTF-8.
  // Throws InputError for an unknown encoding.
  Transcoder(std::string_view start, const std::string& encoding);

  const std::string& encoding() const { return encoding_; }

  void append(std::string_view bytes, bool is_last, std::string& text);

 private:
  using Converter = std::unique_ptr<UConverter, void (*)(UConverter*)>;

  void unify_line_ends(std::string& text, std::size_t from);

  std::string encoding_;
  Converter from_;
  Converter to_;
  // UTF-16 on its way between the two.
  std::array<char16_t, 1024> pivot_{};
  Range in_pivot_;
  bool at_start_ = true;
  bool after_carriage_return_ = false;
};

// The text of a whole file. Throws InputError, with the line, if it is neither UTF-8 nor what its mark says.
std::string to_text(std::string_view bytes, const std::string& file_name);

// The same for a part of a file that a Transcoder has converted, which begins in line `first_line`.
void require_valid(std::string_view text, const std::string& file_name, Index first_line,
                   const std::string& encoding, std::string_view remedy = "save the file as UTF-8");

Index count_line_ends(std::string_view text);

// In bytes; 0 if `text` does not begin with a character in UTF-8.
std::size_t length_of_first_character(std::string_view text);

void append_character(std::string& text, char32_t code);

}  // namespace lockstep::text

#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "text/unicode.hpp"

// Pre-tokenizers: they cut a text into the pieces within which tokens are merged. Each is a regular
// expression in a tokenizer's files, and a scanner here, which never backtracks and accepts any bytes.
namespace lockstep::text {

enum class Splitting : std::uint8_t {
  none,
  gpt2,
  smollm2,  // each digit on its own, and GPT-2's rules between them
  qwen2,
  llama3,  // as qwen2, with up to three digits in a piece
};

// Where the piece that begins at `at` ends.
std::size_t end_of_piece(Splitting splitting, std::string_view text, std::size_t at);

// Whether a piece ends between these two in any text, and the pieces on either side are those that the two
// halves of the text have on their own.
bool always_parts(Splitting splitting, Character before, Character after);

}  // namespace lockstep::text

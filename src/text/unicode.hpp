#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

// What tokenizers need to know about Unicode. All of it comes from ICU.
namespace lockstep::text {

// The categories L and N, the property White_Space, and the rest.
enum class Kind : std::uint8_t { letter, number, space, other };

struct Character {
  std::int32_t code;  // negative for bytes that are not UTF-8, whose kind is `other`
  std::uint8_t bytes;
  Kind kind;
};

Character wide_character_at(std::string_view text, std::size_t at);

inline constexpr std::array<Kind, 128> kAsciiKinds = [] {
  std::array<Kind, 128> kinds{};
  for (int code = 0; code < 128; ++code) {
    kinds[code] = Kind::other;
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') kinds[code] = Kind::letter;
    if (code >= '0' && code <= '9') kinds[code] = Kind::number;
    if (code == ' ' || (code >= '\t' && code <= '\r')) kinds[code] = Kind::space;
  }
  return kinds;
}();

inline Character character_at(std::string_view text, std::size_t at) {
  const auto lead = static_cast<unsigned char>(text[at]);
  return lead < 128 ? Character{lead, 1, kAsciiKinds[lead]} : wide_character_at(text, at);
}

constexpr bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xc0) == 0x80; }

// Takes the characters off `bytes`, with U+FFFD for what is not UTF-8. If `more` bytes may follow, it leaves
// an unfinished character.
std::string take_characters(std::string_view& bytes, bool more);

bool is_utf8(std::string_view bytes);

// With its bytes.
std::pair<std::int32_t, std::int32_t> wide_code_at(std::string_view text, std::size_t at);

// The code of character_at(), which is quicker to find than its kind. Moves `at` past it.
inline std::int32_t take_code(std::string_view text, std::size_t& at) {
  const std::int32_t lead = static_cast<unsigned char>(text[at]);
  if (lead < 128) return text[at++];
  // Most others have two or three bytes. Overlong forms and surrogates are left to ICU.
  if (lead >= 0xc2 && lead < 0xf0 && text.size() - at > 2 && is_continuation(text[at + 1])) {
    const std::int32_t start = (lead & 0x1f) << 6 | (text[at + 1] & 0x3f);
    if (lead < 0xe0) {
      at += 2;
      return start;
    }
    if (start >= 0x20 && start >> 5 != 0x1b && is_continuation(text[at + 2])) {
      at += 3;
      return start << 6 | (text[at - 1] & 0x3f);
    }
  }
  const auto [code, bytes] = wide_code_at(text, at);
  at += bytes;
  return code;
}

// The character that ends at `end`, which is not 0.
Character character_before(std::string_view text, std::size_t end);

// The code of a text of one character, and else a negative number.
std::int32_t only_code_of(std::string_view text);

// The ends of the white space that follows `at`, and of that which precedes it.
std::size_t skip_spaces(std::string_view text, std::size_t at);
std::size_t skip_spaces_back(std::string_view text, std::size_t at);

// Letters, marks, decimal digits, connectors such as the underscore, and joiners.
bool is_word_character(std::int32_t code);

// Of the category M, which is part of Kind::other.
bool is_mark(std::int32_t code);

// For a letter. Title case counts as upper.
enum class Case : std::uint8_t { upper, lower, neither };
Case case_of(std::int32_t code);

// Without regard to the language or to the neighbours.
std::string lower_case_of(std::int32_t code);

enum class Form : std::uint8_t { nfc, nfd, nfkc, nfkd };

// `text` itself if it is in that normalization form, and else its normal form, held by `storage`. Bytes that
// are not UTF-8 stay. Throws InputError for thousands of combining marks in a row.
std::string_view to_form(Form form, std::string_view text, std::string& storage);

// Whether the form never joins the character to, or swaps it with, what comes before.
bool has_boundary_before(Form form, std::int32_t code);
// Whether it also keeps the character, unless a mark follows.
bool is_starter(Form form, std::int32_t code);

}  // namespace lockstep::text

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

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

// `text` itself if it is in Normalization Form C, and else its normal form, held by `storage`. Bytes that are
// not UTF-8 stay. Throws InputError for thousands of combining marks in a row.
std::string_view to_nfc(std::string_view text, std::string& storage);

// Whether NFC keeps the character, and never joins it to, or swaps it with, what comes before.
bool is_nfc_starter(std::int32_t code);

}  // namespace lockstep::text

#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace lockstep::records {

// The first place from `at` on with a quote, a backslash or a control character, or else the text's end.
inline std::size_t find_byte_to_escape(std::string_view text, std::size_t at) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  // Sets a high bit if some byte is below the bound, and only then.
  const auto below = [](std::uint64_t bytes, std::uint64_t bound) {
    return (bytes - bound * kOnes) & ~bytes;
  };
  for (std::uint64_t bytes = 0; at + sizeof bytes <= text.size(); at += sizeof bytes) {
    std::memcpy(&bytes, text.data() + at, sizeof bytes);
    const std::uint64_t found =
        below(bytes, ' ') | below(bytes ^ '"' * kOnes, 1) | below(bytes ^ '\\' * kOnes, 1);
    if ((found & 0x80 * kOnes) != 0) break;
  }
  while (at < text.size() && static_cast<unsigned char>(text[at]) >= ' ' && text[at] != '"' &&
         text[at] != '\\')
    ++at;
  return at;
}

// Every byte of a table passes here, which is why it is not left to nlohmann's dump().
inline void append_json_string(std::string& json, std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  json += '"';
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::size_t end = find_byte_to_escape(text, at);
    json.append(text.data() + at, end - at);
    at = end;
    if (at == text.size()) break;
    json += '\\';
    switch (const char letter = text[at]) {
      case '"':
      case '\\': json += letter; break;
      case '\n': json += 'n'; break;
      case '\r': json += 'r'; break;
      case '\t': json += 't'; break;
      default: json += {'u', '0', '0', kDigits[letter >> 4], kDigits[letter & 15]};
    }
  }
  json += '"';
}

}  // namespace lockstep::records

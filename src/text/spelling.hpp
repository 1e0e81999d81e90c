#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// A byte-level vocabulary spells each byte as a printable character. One with byte fallback spells it <0xAB>.
namespace lockstep::text {

// Printable Latin-1 stands for itself, and the other 68 bytes follow it in order.
inline constexpr std::array<std::int32_t, 256> kCodesOfBytes = [] {
  std::array<std::int32_t, 256> codes{};
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    codes[byte] = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
  }
  return codes;
}();

std::string spelling_of(std::string_view bytes);
// Nothing if a character stands for no byte.
std::optional<std::string> bytes_of(std::string_view spelling);

std::string fallback_spelling_of(unsigned char byte);
std::optional<char> fallback_byte_of(std::string_view spelling);

}  // namespace lockstep::text

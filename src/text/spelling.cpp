#include "text/spelling.hpp"

#include <fmt/core.h>

#include <charconv>

#include "text/encoding.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

constexpr std::array<int, 256 + 68> kBytesOfCodes = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCodesOfBytes[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string spelling_of(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) append_character(spelling, kCodesOfBytes[byte]);
  return spelling;
}

std::optional<std::string> bytes_of(std::string_view spelling) {
  std::string bytes;
  for (std::size_t at = 0; at < spelling.size();) {
    const std::int32_t code = take_code(spelling, at);
    if (code < 0 || code >= std::ssize(kBytesOfCodes) || kBytesOfCodes[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytesOfCodes[code]);
  }
  return bytes;
}

std::string fallback_spelling_of(unsigned char byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<char> fallback_byte_of(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace lockstep::text

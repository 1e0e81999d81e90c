#include "text/segment.hpp"

#include <array>
#include <cstring>

namespace lockstep::text {

void Rewriter::keep_replacing(char byte, std::string_view text) {
  constexpr std::size_t kWordBytes = 4;
  const std::string_view source = source_.text;
  const bool is_traced = source_.marks != nullptr || text.size() > kWordBytes;
  const std::string_view traced = source.substr(0, is_traced ? source.size() : source_.lead);
  std::size_t kept = 0;
  for (std::size_t at = traced.find(byte); at != std::string_view::npos; at = traced.find(byte, kept)) {
    keep(kept, at);
    put(text, at);
    kept = at + 1;
  }
  keep(kept, traced.size());
  if (is_traced) return;

  // Spaces are too frequent to search for, and too irregular for a branch: each byte writes a whole word.
  using Word = std::array<char, kWordBytes>;
  std::array<Word, 256> words{};
  std::array<std::uint8_t, 256> sizes{};
  for (int each = 0; each < 256; ++each) words[each][0] = static_cast<char>(each);
  sizes.fill(1);
  std::ranges::copy(text, words[static_cast<unsigned char>(byte)].begin());
  sizes[static_cast<unsigned char>(byte)] = static_cast<std::uint8_t>(text.size());
  constexpr std::size_t kBlock = 1024;
  std::array<char, kBlock * kWordBytes> block;
  for (std::size_t at = traced.size(); at < source.size(); at += kBlock) {
    std::size_t size = 0;
    for (const unsigned char each : source.substr(at, kBlock)) {
      std::memcpy(&block[size], &words[each], kWordBytes);
      size += sizes[each];
    }
    text_.append(block.data(), size);
  }
}

}  // namespace lockstep::text

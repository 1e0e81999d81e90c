#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/index.hpp"
#include "data/mapped_file.hpp"

namespace lockstep::data {

static_assert(std::endian::native == std::endian::little, "datasets are little-endian and read in place");

// The values are the format's codes. 6 and 7 are floating-point types.
enum class TokenType : std::uint8_t { uint8 = 1, int8 = 2, int16 = 3, int32 = 4, int64 = 5, uint16 = 8 };

// Calls `function` with a zero of the type.
template <class Function>
constexpr decltype(auto) with_token_type(TokenType type, Function&& function) {
  switch (type) {
    case TokenType::uint8: return function(std::uint8_t{});
    case TokenType::int8: return function(std::int8_t{});
    case TokenType::int16: return function(std::int16_t{});
    case TokenType::uint16: return function(std::uint16_t{});
    case TokenType::int32: return function(std::int32_t{});
    default: return function(std::int64_t{});
  }
}

constexpr Index bytes_per_token(TokenType type) {
  return with_token_type(type, [](auto zero) { return Index{sizeof(zero)}; });
}

// The start of PREFIX.idx. These arrays follow it without padding:
//   int32 lengths[entries]        in tokens
//   int64 offsets[entries]        in bytes, into PREFIX.bin
//   int64 boundaries[boundaries]  each document's first entry, and lastly the number of entries
//   int8  modes[entries]          only in multimodal files; never read
struct [[gnu::packed]] IndexHeader {
  std::array<char, 9> magic{"MMIDIDX\0"};
  std::uint64_t version = 1;
  TokenType type{};
  Index entries = 0;
  Index boundaries = 0;
};
static_assert(sizeof(IndexHeader) == 34);

// What to do about a damaged dataset.
inline constexpr std::string_view kRestore = "copy the dataset again, or prepare it again";

// Megatron's PREFIX.idx. Opening it checks all that can be checked in constant time. Errors are InputError.
class IndexFile {
 public:
  explicit IndexFile(std::string path);

  const MappedFile& file() const { return file_; }
  const std::string& path() const { return file_.path(); }
  TokenType type() const { return header_.type; }
  Index entries() const { return header_.entries; }
  Index documents() const { return header_.boundaries - 1; }
  Index tokens() const { return tokens_; }

  // Where some entries lie among the tokens, by the first one's offset and that of the one after them.
  Range tokens_of(Range some) const;

  // These three trust the file: verify it first.
  Index length(Index entry) const { return file_.load<std::int32_t>(kArrays + 4 * entry); }
  Range tokens_of(Index entry) const { return {first_token(entry), first_token(entry) + length(entry)}; }
  Index boundary(Index document) const { return file_.load<Index>(kArrays + 12 * entries() + 8 * document); }

  // Checks that some entries lie end to end, within tokens().
  void verify(Range some) const;
  // Checks every entry and boundary.
  void verify() const;

 private:
  void read_header();
  void check_size() const;
  Index count_tokens() const;
  [[noreturn]] void damaged(const std::string& how) const;

  static constexpr Index kArrays = sizeof(IndexHeader);
  Index first_token(Index entry) const { return offset(entry) / bytes_per_token(type()); }
  Index offset(Index entry) const { return file_.load<Index>(kArrays + 4 * entries() + 8 * entry); }

  MappedFile file_;
  IndexHeader header_;
  Index tokens_ = 0;
};

}  // namespace lockstep::data

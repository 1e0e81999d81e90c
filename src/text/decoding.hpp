#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "text/normalizer.hpp"
#include "text/pre_tokenizer.hpp"

// The steps of a tokenizer's decoder. Each turns a list of tokens into another.
namespace lockstep::text {

struct ByteLevel {};
struct ByteFallback {};
struct Fuse {};
struct SpaceBetween {};  // what is done without a decoder

struct StripEnds {
  std::string content;
  std::size_t start;
  std::size_t stop;
};

using Decoding = std::variant<ByteLevel, ByteFallback, Fuse, SpaceBetween, StripEnds, Replace, Metaspace>;

// Which part of a text some tokens are. Only a whole text is made valid UTF-8.
enum class Extent : std::uint8_t { whole, start, middle };

// From the spellings of tokens, which it uses up.
std::string decoded(std::span<const Decoding> steps, std::vector<std::string>& tokens, Extent extent);

}  // namespace lockstep::text

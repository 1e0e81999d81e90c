#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep::text {

// What training on its ids needs to know of a SentencePiece model. Nothing here encodes or decodes with one.
struct SentencePieces {
  std::vector<std::string> pieces;  // by id
  std::optional<Index> begin;
  std::optional<Index> end;
  std::optional<Index> padding;
};

// From the bytes of a tokenizer.model. Nothing if they are not a whole SentencePiece model.
std::optional<SentencePieces> parse_sentencepiece(std::string_view bytes);

}  // namespace lockstep::text

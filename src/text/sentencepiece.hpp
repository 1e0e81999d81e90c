#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep::text {

// A SentencePiece model. The numbers of the kinds are those in the file.
struct SentencePieces {
  enum class Algorithm : std::uint8_t { unigram = 1, bpe = 2 };
  enum class Kind : std::uint8_t { normal = 1, unknown = 2, control = 3, user_defined = 4 };

  struct Piece {
    std::string text;
    float score = 0;
    Kind kind = Kind::normal;
  };

  std::vector<Piece> pieces;  // by id
  std::optional<Index> unknown;
  std::optional<Index> begin;
  std::optional<Index> end;
  std::optional<Index> padding;

  Algorithm algorithm = Algorithm::unigram;
  bool byte_fallback = false;
  bool treat_whitespace_as_suffix = false;
  std::string normalization_rule;
  bool has_character_map = false;
  bool add_dummy_prefix = true;
  bool remove_extra_whitespaces = true;
  bool escape_whitespaces = true;
};

// From the bytes of a tokenizer.model. Nothing if they are not a whole SentencePiece model.
std::optional<SentencePieces> parse_sentencepiece(std::string_view bytes);

}  // namespace lockstep::text

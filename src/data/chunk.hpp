#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

// A stretch of one input that any thread of any rank can turn into ids on its own: whole JSON lines, or plain
// text up to a place where the tokenizer allows a cut.
struct Chunk {
  struct Place {
    Index input = 0;
    bool plain = false;
    bool first = false;  // of its input
    bool last = false;
  };

  Place place;
  std::string text;
  std::string refusal;  // in place of text that has no end in sight

  void each_part(auto visit) { visit(place, text, refusal); }
};

struct EncodedChunk {
  struct Boundary {
    Index tokens;  // the chunk's ids before it
    enum class Of : Index { entry, document } of;
  };
  // Counted in the chunk, from 0.
  struct Lines {
    Index ended = 0;  // where the error is, if there is one
    Index not_utf8 = -1;
  };

  Chunk::Place place;
  Lines lines;
  std::vector<std::int32_t> ids;
  std::vector<std::uint8_t> mask;  // for chats
  std::vector<Boundary> boundaries;
  std::string error;

  void each_part(auto visit) { visit(place, lines, ids, mask, boundaries, error); }
};

// Bad input is not thrown but returned, so that the first in the files is the one that is reported.
EncodedChunk encode_chunk(const Chunk& chunk, const text::Tokenizer& tokenizer, const std::string& key,
                          bool chats);

// The first line that is not blank, which `lines` is moved past; empty if there is none. Counts the lines
// that it skips.
std::string_view next_record(std::string_view& lines, Index& skipped);

}  // namespace lockstep::data

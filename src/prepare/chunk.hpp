#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "prepare/findings.hpp"
#include "prepare/settings.hpp"
#include "records/record.hpp"
#include "records/source.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::prepare {

// A stretch of one input that any thread of any rank can turn into ids on its own: whole rows of JSON, or
// plain text up to a place where the tokenizer allows a cut.
struct Chunk {
  struct Place {
    Index input = 0;
    Index first_row = 1;
    records::Container container = records::Container::text;
    bool first = false;  // of its input
    bool last = false;   // likewise, and only of plain text
  };

  Place place;
  std::string path;
  std::string text;
  std::string problem;         // in place of the text of one row
  std::string unread_columns;  // that the rows leave out, each followed by a zero byte

  bool is_plain() const { return place.container == records::Container::text; }
  void each_part(auto visit) { visit(place, path, text, problem, unread_columns); }
};

struct EncodedChunk {
  struct Boundary {
    Index tokens;  // the chunk's ids before it
    enum class Of : Index { entry, document } of;
  };

  std::vector<std::int32_t> ids;
  std::vector<std::uint8_t> mask;  // for chats and pairs
  std::vector<Boundary> boundaries;
  std::string error;  // with its place

  void each_part(auto visit) { visit(ids, mask, boundaries, error); }
};

// That of its first row with a known shape.
std::optional<records::Kind> kind_of(const Chunk& chunk, const records::Columns& columns);

// Any number of threads may use one at once.
struct ChunkEncoder {
  const Settings& settings;
  const text::Tokenizer& tokenizer;
  records::Kind kind;
  bool shows_example;

  // Bad input is not thrown but returned, so that the first in the files is the one that is reported.
  EncodedChunk encode(const Chunk& chunk, Findings& findings) const;
};

}  // namespace lockstep::prepare

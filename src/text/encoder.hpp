#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "text/definition.hpp"
#include "text/merger.hpp"
#include "text/segment.hpp"
#include "text/token_finder.hpp"

namespace lockstep::text {

// From text to ids: finds the added tokens, normalises what lies between them, finds those that are
// normalised too, cuts the rest into pieces, and merges each.
class Encoder {
 public:
  // Keeps a reference.
  explicit Encoder(const Definition& definition);

  void encode(std::string_view text, bool find_added, std::vector<std::int32_t>& ids,
              bool continues = false) const;
  // Appends the ids, with added tokens found, and for each a 1 if it overlaps one of the sorted, disjoint
  // ranges of bytes.
  void encode_marked(std::string_view text, std::span<const Range> marked, std::vector<std::int32_t>& ids,
                     std::vector<std::uint8_t>& marks) const;

  // See Tokenizer::last_cut.
  std::size_t last_cut(std::string_view text, std::size_t searched) const;

 private:
  void write(Segment whole, bool find_added, MergeWriter& writer) const;
  bool can_cut(Cut cut) const;

  const Definition& definition_;
  Merger merger_;
  TokenFinder raw_;
  TokenFinder normalized_;
};

}  // namespace lockstep::text

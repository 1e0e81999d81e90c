#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "text/definition.hpp"
#include "text/merger.hpp"

namespace lockstep::text {

// From text to ids: finds the added tokens, normalises what lies between them, and merges its pieces.
class Encoder {
 public:
  // Keeps a reference.
  explicit Encoder(const Definition& definition);

  void encode(std::string_view text, bool find_added, std::vector<std::int32_t>& ids) const;
  // Appends the ids, with added tokens found, and for each a 1 if it overlaps one of the sorted, disjoint
  // ranges of bytes.
  void encode_marked(std::string_view text, std::span<const Range> marked, std::vector<std::int32_t>& ids,
                     std::vector<std::uint8_t>& marks) const;

  // See Tokenizer::last_cut.
  std::size_t last_cut(std::string_view text, std::size_t searched) const;

 private:
  class AddedTokens {
   public:
    void add(const std::string& content, std::int32_t id);
    // Appends the ids of the leftmost, longest matches, and calls `between` with the text around them.
    template <class Between>
    void split(std::string_view text, std::vector<std::int32_t>& ids, Between between) const;

   private:
    std::map<std::string, std::int32_t, std::less<>> ids_;
    std::set<std::size_t, std::greater<>> lengths_;
    std::bitset<256> first_bytes_;
  };

  bool can_cut(std::string_view text, std::size_t at, Character before) const;

  const Definition& definition_;
  Merger merger_;
  AddedTokens raw_;
  AddedTokens normalized_;
  std::bitset<1 << 16> neighbours_;  // the pairs of bytes that occur in added tokens
};

}  // namespace lockstep::text

#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/definition.hpp"
#include "text/segment.hpp"

namespace lockstep::text {

// Finds added tokens in a text: the leftmost first, and there the longest.
class TokenFinder {
 public:
  struct Found {
    std::int32_t id;
    std::size_t begin;  // with the white space that it strips
    std::size_t end;
    std::size_t end_of_content;
  };

  // Keeps a reference to the token. `content` is its text, as it is looked for.
  void add(std::string_view content, const AddedToken& token);

  // The one after `last`, which is {} at first.
  std::optional<Found> find(std::string_view text, const Found& last) const;

  // Whether the halves of a text have the tokens of the whole. If `starts_matter`, also whether what follows
  // the cut cannot be the start of a segment.
  bool ignores_cut(const Cut& cut, bool starts_matter) const;

 private:
  // Of a trie. Index 0 stands for none.
  struct Node {
    std::int32_t first_child = 0;
    std::int32_t sibling = 0;
    char byte = 0;
    const AddedToken* token = nullptr;
  };

  std::int32_t child_of(std::int32_t node, char byte) const;

  std::vector<Node> nodes_ = std::vector<Node>(1);
  std::array<std::int32_t, 256> roots_{};
  std::bitset<1 << 16> neighbours_;  // the pairs of bytes that occur in tokens
  std::bitset<256> last_bytes_;
  bool strips_ = false;
  bool has_single_words_ = false;
};

}  // namespace lockstep::text

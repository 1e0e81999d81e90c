#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/definition.hpp"

namespace lockstep::text {

// Byte-pair encoding. A piece of n bytes takes n log n time, and most are found in the thread's cache.
class Merger {
 public:
  // Keeps a reference.
  explicit Merger(const Definition& definition);

  // Whether each byte is a token, whatever stands beside it.
  bool is_bytewise() const { return definition_.merges.empty() && whole_pieces_.empty(); }

  // Appends the ids of the pieces of a normalised text that has no added tokens.
  void encode(std::string_view text, std::vector<std::int32_t>& ids) const;

 private:
  struct Workspace;

  struct Slot {
    std::int32_t left = kNoToken;
    std::int32_t right = kNoToken;
    std::int32_t rank = kNoToken;
  };

  std::size_t slot_of(std::int32_t left, std::int32_t right) const;
  void append_bytes(std::string_view text, std::vector<std::int32_t>& ids) const;
  void append_cached(std::string_view piece, Workspace& space, std::vector<std::int32_t>& ids) const;
  void append_merged(std::string_view piece, Workspace& space, std::vector<std::int32_t>& ids) const;
  void merge(Workspace& space) const;

  const Definition& definition_;
  std::uint64_t serial_;     // tells whose pieces a thread's cache holds
  std::vector<Slot> ranks_;  // a hash table with linear probing
  std::unordered_map<std::string_view, std::int32_t> whole_pieces_;
};

}  // namespace lockstep::text

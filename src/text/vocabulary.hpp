#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/table.hpp"

namespace lockstep::text {

inline constexpr std::int32_t kNoToken = -1;

struct Merge {
  std::int32_t left;
  std::int32_t right;
  std::int32_t joined;
};

// Throws InputError unless `id` is a whole number that a token may have.
std::int32_t checked_id(const nlohmann::json& id, std::string_view token);

// The tokens and merges of a BPE model, as its files spell them and in their order. There are up to a
// million, so they share one buffer.
class Vocabulary {
 public:
  struct Token {
    std::string_view spelling;
    std::int32_t id;
  };

  struct Pair {
    std::string_view left;
    std::string_view right;
    std::string_view joined;
  };

  // Makes room for what a file of this size usually holds. What stays unused takes no memory.
  void reserve(std::size_t file_bytes);
  // A later id for the same spelling replaces the earlier.
  void add(std::string_view spelling, std::int32_t id);
  void add_merge(std::string_view left, std::string_view right);
  // From "left right".
  void add_merge(std::string_view line);

  // kNoToken if there is none.
  std::int32_t find(std::string_view spelling) const;
  bool contains(std::string_view spelling) const { return find(spelling) != kNoToken; }

  std::size_t size() const { return tokens_.size(); }
  Token token(std::size_t number) const { return {spelling_at(tokens_[number]), tokens_[number].value}; }
  std::size_t merge_count() const { return merges_.size(); }
  Pair merge(std::size_t rank) const {
    const std::string_view joined = spelling_at(merges_[rank]);
    return {joined.substr(0, merges_[rank].value), joined.substr(merges_[rank].value), joined};
  }
  std::size_t spelling_bytes() const { return bytes_.size(); }
  // Fills `ids` from that rank on, with kNoToken for what is no token.
  void find_merges(std::size_t first_rank, std::span<Merge> ids) const;

 private:
  struct Entry {
    std::uint32_t begin;
    std::uint32_t size;
    std::int32_t value;  // a token's id, or the size of a merge's left part
  };

  struct Slot {
    std::uint32_t hash = 0;
    std::int32_t number = kNoToken;
  };

  std::string_view spelling_at(const Entry& entry) const { return {bytes_.data() + entry.begin, entry.size}; }
  std::size_t slot_of(std::string_view spelling, std::uint32_t hash) const;
  std::int32_t find(std::string_view spelling, std::uint32_t hash) const;
  Entry store(std::string_view first, std::string_view second, std::int32_t value);
  void grow();

  std::string bytes_;
  std::vector<Entry> tokens_;
  std::vector<Entry> merges_;
  Table<Slot> slots_ = Table<Slot>(16);  // a hash table with linear probing
};

}  // namespace lockstep::text

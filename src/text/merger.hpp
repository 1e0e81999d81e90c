#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/definition.hpp"
#include "text/segment.hpp"
#include "text/table.hpp"

namespace lockstep::text {

// The tables of byte-pair encoding. It starts from units: characters, or the characters that spell bytes.
class Merger {
 public:
  // Keeps a reference.
  explicit Merger(const Definition& definition);

  // Whether a piece that is cut in two there keeps its ids.
  bool ignores_cut(const Cut& cut) const;

 private:
  friend class MergeWriter;

  struct Slot {
    std::uint64_t pair = ~std::uint64_t{0};
    std::int32_t rank = kNoToken;
    std::int32_t joined = kNoToken;
  };

  // A cache line, filled from its start.
  struct alignas(64) Bucket {
    std::array<Slot, 4> slots;
  };

  void fill_ranks();
  std::size_t first_bucket_of(std::uint64_t pair) const;
  std::pair<std::size_t, int> place_of(std::uint64_t pair) const;
  std::int32_t take_unit(std::string_view text, std::size_t& at) const;
  std::int32_t id_of_unit(std::int32_t unit) const;
  bool are_independent(std::int32_t before, std::int32_t after) const;
  void find_unmerged_tokens() const;
  std::int32_t find_whole(std::string_view piece) const;

  const Definition& definition_;
  std::uint64_t serial_;  // tells whose pieces a thread's cache holds
  int cache_bits_;        // a miss costs more the more merges there are
  Table<Bucket> ranks_;   // a hash table with linear probing
  std::vector<std::int32_t> unit_ids_;
  std::vector<std::uint64_t> joins_;  // a Bloom filter of the units that meet where a merge joins two tokens
  std::size_t longest_spelling_ = 0;
  bool falls_back_alone_ = false;  // any unit that is no token becomes bytes, which merge with nothing
  bool is_bytewise_ = false;       // each byte is a token, whatever stands beside it

  // For ignore_merges: the neighbouring units in tokens that merges do not make, with kNoToken beyond their
  // ends. Few tokenizers ever need them.
  mutable std::once_flag unmerged_once_;
  mutable std::set<std::pair<std::int32_t, std::int32_t>> unmerged_;
};

// Appends the ids of pieces, and their marks if those are wanted. A piece of n bytes takes n log n time, and
// most are found in the thread's cache. A thread has one writer at a time.
class MergeWriter {
 public:
  // Keeps references. `ids` has spare room at its end until the writer is destroyed.
  MergeWriter(const Merger& merger, std::vector<std::int32_t>& ids, std::vector<std::uint8_t>* marks);
  MergeWriter(const MergeWriter&) = delete;
  MergeWriter& operator=(const MergeWriter&) = delete;
  ~MergeWriter() { ids_.resize(count_); }

  // It is quicker with some dozens at a time.
  void add_pieces(std::span<const Segment> pieces);
  void add_token(std::int32_t id, const Segment& segment);

 private:
  friend class Merger;
  struct Workspace;

  static Workspace& workspace_for(const Merger& merger);
  std::int32_t* room_for(std::size_t ids);
  void add_id(std::int32_t id, bool is_marked);
  template <class Entry, class Add>
  void add_cached(const Segment& part, bool may_be_whole, Table<Entry>& cache, Add add);
  void prefetch(std::string_view part, bool may_be_whole) const;
  void add_long_piece(const Segment& piece);
  void add_uncommon_part(const Segment& part, bool may_be_whole);
  void add_part(const Segment& part, bool may_be_whole);
  void add_merged(const Segment& part, bool may_be_whole);
  void make_symbols(const Segment& part);
  std::uint64_t look_up(std::int32_t at);
  void join(std::int32_t at);
  void merge_few();
  void merge_many();

  const Merger& merger_;
  const Definition& definition_;
  Workspace& space_;
  std::vector<std::int32_t>& ids_;
  std::size_t count_;  // of the ids that are written
  std::vector<std::uint8_t>* marks_;
};

}  // namespace lockstep::text

#include "text/merger.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <functional>
#include <future>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/encoding.hpp"
#include "text/spelling.hpp"
#include "text/tokenizer.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr int kFewestCacheBits = 10;
constexpr int kMostCacheBits = 18;
constexpr std::size_t kShortEntriesPerLong = 8;
constexpr std::size_t kFewSymbols = 48;
constexpr int kJoinBits = 22;

template <class Word>
std::uint64_t load_word(const char* bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

// An entry of the first cache: half a cache line, which most words of English fit.
struct alignas(32) ShortEntry {
  static constexpr std::size_t kMostBytes = 15;
  using Key = std::array<std::uint64_t, 2>;

  // Words that overlap cover the bytes without a loop, and the last byte has their number.
  static Key key_of(std::string_view piece, bool may_be_whole) {
    static_assert(std::endian::native == std::endian::little);
    const char* const bytes = piece.data();
    const std::size_t size = piece.size();
    const std::uint64_t tag = (2 * size + (may_be_whole ? 1 : 0)) << 56;
    if (size < 4) {
      return {load_word<std::uint8_t>(bytes) | load_word<std::uint8_t>(bytes + size / 2) << 8 |
                  load_word<std::uint8_t>(bytes + size - 1) << 16,
              tag};
    }
    const std::size_t step = size / 8 * 4;
    const auto pair_at = [&](std::size_t at) {
      return load_word<std::uint32_t>(bytes + at) | load_word<std::uint32_t>(bytes + at + step) << 32;
    };
    return {pair_at(0), tag | pair_at(size - 4 - step) >> 8};
  }

  Key key{};
  std::array<std::int32_t, 4> ids{};  // filled up with kNoToken
};

// An entry of the second cache, for the words of scripts that take several bytes or tokens for a letter.
struct alignas(64) LongEntry {
  static constexpr std::size_t kMostBytes = 47;
  using Key = std::array<std::uint64_t, 6>;

  static Key key_of(std::string_view piece, bool may_be_whole) {
    Key key{};
    std::memcpy(key.data(), piece.data(), piece.size());
    key.back() |= (2 * piece.size() + (may_be_whole ? 1 : 0)) << 56;
    return key;
  }

  Key key{};
  std::array<std::int32_t, 20> ids{};
};

template <class Entry>
Entry& entry_for(const typename Entry::Key& key, Table<Entry>& cache) {
  std::uint64_t hash = 0;
#pragma GCC unroll 8
  for (const std::uint64_t word : key) hash = (std::rotl(hash, 23) ^ word) * kGoldenRatio;
  return cache[(hash >> 32) * cache.size() >> 32];
}

std::uint64_t pair_of(std::int32_t left, std::int32_t right) {
  return std::uint64_t{static_cast<std::uint32_t>(left)} << 32 | static_cast<std::uint32_t>(right);
}

// The pairs with the same first unit lie together, so that those of one script take few cache lines.
std::uint32_t join_bit_of(std::int32_t before, std::int32_t after) {
  return (static_cast<std::uint32_t>(before) * 2654435761U + static_cast<std::uint32_t>(after)) %
         (1U << kJoinBits);
}

// A token of the piece, in a doubly linked list.
struct Symbol {
  std::int32_t id;
  std::int32_t previous;
  std::int32_t next;
  std::int32_t rank = kNoToken;  // of its merge with the next
  std::int32_t joined = kNoToken;
  bool is_marked = false;
};

// The rank above the place: the least is the earliest merge's leftmost occurrence, and kNoToken
// comes last.
using Candidate = std::uint64_t;
constexpr std::int32_t rank_of(Candidate candidate) { return static_cast<std::int32_t>(candidate >> 32); }

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

}  // namespace

Merger::Merger(const Definition& definition)
    : definition_(definition),
      serial_(next_serial()),
      cache_bits_(std::clamp(static_cast<int>(std::bit_width(4 * definition.merges.size())), kFewestCacheBits,
                             kMostCacheBits)),
      joins_((1 << kJoinBits) / 64),
      falls_back_alone_(definition.byte_fallback) {
  auto ranks = std::async([&] { fill_ranks(); });
  const Vocabulary& vocabulary = definition.description.vocabulary;
  for (std::size_t number = 0; number < vocabulary.size(); ++number) {
    const auto [spelling, id] = vocabulary.token(number);
    longest_spelling_ = std::max(longest_spelling_, spelling.size());
    const std::int32_t unit = only_code_of(spelling);
    if (unit >= std::ssize(unit_ids_)) unit_ids_.resize(unit + 1, kNoToken);
    if (unit >= 0) unit_ids_[unit] = id;
  }
  for (std::int32_t byte = 0; byte < 256; ++byte) {
    if (definition.fallback_ids[byte] == kNoToken && (byte >= 128 || id_of_unit(byte) == kNoToken))
      falls_back_alone_ = false;
  }
  is_bytewise_ =
      definition.byte_level && definition.merges.empty() && !definition.ignore_merges &&
      std::ranges::none_of(kCodesOfBytes, [&](std::int32_t unit) { return id_of_unit(unit) == kNoToken; });
  for (std::size_t rank = 0; rank < vocabulary.merge_count(); ++rank) {
    const auto [left, right, joined] = vocabulary.merge(rank);
    std::size_t start = 0;
    const std::uint32_t bit = join_bit_of(character_before(left, left.size()).code, take_code(right, start));
    joins_[bit / 64] |= std::uint64_t{1} << bit % 64;
    if (fallback_byte_of(left) || fallback_byte_of(right)) falls_back_alone_ = false;
  }
  ranks.get();
}

void Merger::fill_ranks() {
  const std::vector<Merge>& merges = definition_.merges;
  ranks_.resize(std::bit_ceil(merges.size() * 3 / 8 + 1));
  for (std::int32_t rank = 0; rank < std::ssize(merges); ++rank) {
    const Merge& later = merges[std::min<std::size_t>(rank + 16, merges.size() - 1)];
    __builtin_prefetch(&ranks_[first_bucket_of(pair_of(later.left, later.right))]);
    const auto [left, right, joined] = merges[rank];
    const auto [bucket, slot] = place_of(pair_of(left, right));
    ranks_[bucket].slots[slot] = {pair_of(left, right), rank, joined};
  }
}

inline std::size_t Merger::first_bucket_of(std::uint64_t pair) const {
  return ((pair ^ pair >> 8) * kGoldenRatio >> 32) * ranks_.size() >> 32;
}

// The bucket and the slot of the pair, or the free one where it would go. No branch depends on which it is.
inline std::pair<std::size_t, int> Merger::place_of(std::uint64_t pair) const {
  for (std::size_t at = first_bucket_of(pair);; at = (at + 1) & (ranks_.size() - 1)) {
    unsigned fits = 0;
#pragma GCC unroll 4
    for (int number = 0; number < 4; ++number) {
      const Slot& slot = ranks_[at].slots[number];
      fits |= ((slot.pair == pair ? 1U : 0U) | (slot.rank == kNoToken ? 1U : 0U)) << number;
    }
    if (fits != 0) return {at, std::countr_zero(fits)};
  }
}

inline std::int32_t Merger::take_unit(std::string_view text, std::size_t& at) const {
  return definition_.byte_level ? kCodesOfBytes[static_cast<unsigned char>(text[at++])] : take_code(text, at);
}

inline std::int32_t Merger::id_of_unit(std::int32_t unit) const {
  return unit >= 0 && unit < std::ssize(unit_ids_) ? unit_ids_[unit] : kNoToken;
}

inline bool Merger::are_independent(std::int32_t before, std::int32_t after) const {
  // An unknown unit may be dropped, or fused with another.
  if (!falls_back_alone_ && (id_of_unit(before) == kNoToken || id_of_unit(after) == kNoToken)) return false;
  const std::uint32_t bit = join_bit_of(before, after);
  return (joins_[bit / 64] >> bit % 64 & 1) == 0;
}

void Merger::find_unmerged_tokens() const {
  const Vocabulary& vocabulary = definition_.description.vocabulary;
  std::vector<std::int32_t> ids;
  for (std::size_t number = 0; number < vocabulary.size(); ++number) {
    const auto [spelling, id] = vocabulary.token(number);
    const std::string text = definition_.byte_level ? bytes_of(spelling).value_or("") : std::string(spelling);
    ids.clear();
    MergeWriter(*this, ids, nullptr).add_merged({text}, /*may_be_whole=*/false);
    if (ids.size() == 1 && ids.front() == id) continue;
    std::int32_t before = kNoToken;
    for (std::size_t at = 0; at < text.size();) {
      const std::int32_t after = take_unit(text, at);
      unmerged_.emplace(std::exchange(before, after), after);
    }
    unmerged_.emplace(before, kNoToken);
  }
}

bool Merger::ignores_cut(const Cut& cut) const {
  std::string text;
  append_character(text, cut.before);
  std::size_t at = definition_.byte_level ? text.size() - 1 : 0;
  append_character(text, cut.after);
  const std::int32_t before = take_unit(text, at);
  const std::int32_t after = take_unit(text, at);
  if (!are_independent(before, after)) return false;
  if (!definition_.ignore_merges) return true;
  // Neither the piece nor one of its parts may be such a token.
  std::call_once(unmerged_once_, [&] { find_unmerged_tokens(); });
  return !unmerged_.contains({before, after}) && !unmerged_.contains({before, kNoToken}) &&
         !unmerged_.contains({kNoToken, after});
}

std::int32_t Merger::find_whole(std::string_view piece) const {
  if (piece.size() > longest_spelling_) return kNoToken;
  const Vocabulary& vocabulary = definition_.description.vocabulary;
  return definition_.byte_level ? vocabulary.find(spelling_of(piece)) : vocabulary.find(piece);
}

struct MergeWriter::Workspace {
  std::uint64_t owner = 0;
  Table<ShortEntry> short_cache;  // both are direct-mapped
  Table<LongEntry> long_cache;
  std::vector<Symbol> symbols;
  std::vector<Candidate> queue;  // a heap; entries that a merge has outdated stay in it
  std::vector<Candidate> fresh;
};

MergeWriter::Workspace& MergeWriter::workspace_for(const Merger& merger) {
  thread_local Workspace space;
  if (std::exchange(space.owner, merger.serial_) != merger.serial_) {
    space.short_cache.assign(1 << merger.cache_bits_, {});
    space.long_cache.assign(space.short_cache.size() / kShortEntriesPerLong, {});
  }
  return space;
}

MergeWriter::MergeWriter(const Merger& merger, std::vector<std::int32_t>& ids,
                         std::vector<std::uint8_t>* marks)
    : merger_(merger),
      definition_(merger.definition_),
      space_(workspace_for(merger)),
      ids_(ids),
      count_(ids.size()),
      marks_(marks) {}

inline std::int32_t* MergeWriter::room_for(std::size_t ids) {
  constexpr std::size_t kSpare = 64;
  if (count_ + ids > ids_.size()) ids_.resize(count_ + ids + kSpare);
  return ids_.data() + count_;
}

inline void MergeWriter::add_id(std::int32_t id, bool is_marked) {
  *room_for(1) = id;
  ++count_;
  if (marks_ != nullptr) marks_->push_back(is_marked ? 1 : 0);
}

void MergeWriter::add_token(std::int32_t id, const Segment& segment) {
  add_id(id, marks_ != nullptr && segment.is_marked());
}

// Calls `add` unless the cache has the ids.
template <class Entry, class Add>
inline void MergeWriter::add_cached(const Segment& part, bool may_be_whole, Table<Entry>& cache, Add add) {
  const std::size_t size = part.text.size();
  if (size > Entry::kMostBytes ||
      (marks_ != nullptr && !std::equal(part.marks + 1, part.marks + size, part.marks)))
    return add();
  const typename Entry::Key key = Entry::key_of(part.text, may_be_whole);
  Entry& entry = entry_for(key, cache);
  std::uint64_t difference = 0;
  for (std::size_t at = 0; at < key.size(); ++at) difference |= key[at] ^ entry.key[at];
  if (difference == 0) {
    // All are copied, since a branch on their number would be mispredicted.
    std::memcpy(room_for(entry.ids.size()), entry.ids.data(), sizeof(entry.ids));
    std::uint32_t count = 0;
    for (const std::int32_t id : entry.ids) count += id >= 0 ? 1 : 0;
    count_ += count;
    if (marks_ != nullptr) marks_->resize(marks_->size() + count, *part.marks);
    return;
  }
  const std::size_t before = count_;
  add();
  if (count_ - before > entry.ids.size()) return;
  entry.key = key;
  entry.ids.fill(kNoToken);
  std::copy(ids_.data() + before, ids_.data() + count_, entry.ids.begin());
}

inline void MergeWriter::add_part(const Segment& part, bool may_be_whole) {
  add_cached(part, may_be_whole, space_.short_cache, [&] { add_uncommon_part(part, may_be_whole); });
}

void MergeWriter::add_uncommon_part(const Segment& part, bool may_be_whole) {
  add_cached(part, may_be_whole, space_.long_cache, [&] { add_merged(part, may_be_whole); });
}

// The caches are larger than the processor's, so look-ups that are due together wait together.
inline void MergeWriter::prefetch(std::string_view part, bool may_be_whole) const {
  if (part.size() <= ShortEntry::kMostBytes) {
    __builtin_prefetch(&entry_for(ShortEntry::key_of(part, may_be_whole), space_.short_cache));
  } else if (part.size() <= LongEntry::kMostBytes) {
    const LongEntry& entry = entry_for(LongEntry::key_of(part, may_be_whole), space_.long_cache);
    __builtin_prefetch(&entry.key);
    __builtin_prefetch(&entry.ids.back());
  }
}

void MergeWriter::add_pieces(std::span<const Segment> pieces) {
  const bool may_be_whole = definition_.ignore_merges;
  for (const Segment& piece : pieces) prefetch(piece.text, may_be_whole);
  for (const Segment& piece : pieces) {
    if (piece.text.size() <= ShortEntry::kMostBytes) {
      add_part(piece, may_be_whole);
    } else {
      add_cached(piece, may_be_whole, space_.long_cache, [&] { add_long_piece(piece); });
    }
  }
}

// It may be a whole document. Its parts that no merge can join are mostly words, which the caches know.
void MergeWriter::add_long_piece(const Segment& piece) {
  const std::string_view text = piece.text;
  if (merger_.is_bytewise_) {
    std::ranges::transform(text, room_for(text.size()),
                           [&](unsigned char byte) { return merger_.unit_ids_[kCodesOfBytes[byte]]; });
    count_ += text.size();
    if (marks_ != nullptr) marks_->insert(marks_->end(), piece.marks, piece.marks + text.size());
    return;
  }
  if (const std::int32_t id = definition_.ignore_merges ? merger_.find_whole(text) : kNoToken; id != kNoToken)
    return add_token(id, piece);
  std::size_t begin = 0;
  std::size_t at = 0;
  std::array<std::size_t, 32> ends{};
  for (std::int32_t before = merger_.take_unit(text, at); at < text.size();) {
    // The ends are collected first, which takes no branch on where they are.
    std::size_t count = 0;
    while (count < ends.size() && at < text.size()) {
      ends[count] = at;
      const std::int32_t after = merger_.take_unit(text, at);
      count += merger_.are_independent(std::exchange(before, after), after) ? 1 : 0;
    }
    for (std::size_t from = begin; const std::size_t end : std::span(ends).first(count)) {
      prefetch({&text[from], end - from}, /*may_be_whole=*/false);
      from = end;
    }
    for (const std::size_t end : std::span(ends).first(count))
      add_part(piece.slice(std::exchange(begin, end), end), /*may_be_whole=*/false);
  }
  add_part(piece.slice(begin, text.size()), /*may_be_whole=*/false);
}

void MergeWriter::add_merged(const Segment& part, bool may_be_whole) {
  if (std::ssize(part.text) > Tokenizer::kLongestWord) {
    throw InputError(
        fmt::format("a word is longer than {}; break it up", format_bytes(Tokenizer::kLongestWord)));
  }
  if (const std::int32_t id = may_be_whole ? merger_.find_whole(part.text) : kNoToken; id != kNoToken)
    return add_token(id, part);
  make_symbols(part);
  const std::vector<Symbol>& symbols = space_.symbols;
  if (symbols.size() <= kFewSymbols && !definition_.as_megatron) {
    merge_few();
  } else {
    merge_many();
  }
  for (std::int32_t at = 0; at < std::ssize(symbols); at = symbols[at].next)
    add_id(symbols[at].id == kNoToken ? 0 : symbols[at].id, symbols[at].is_marked);
}

void MergeWriter::make_symbols(const Segment& part) {
  std::vector<Symbol>& symbols = space_.symbols;
  symbols.clear();
  const auto add = [&](std::int32_t id, bool is_marked) {
    const auto at = static_cast<std::int32_t>(symbols.size());
    symbols.push_back({.id = id, .previous = at - 1, .next = at + 1, .is_marked = is_marked});
  };
  // As in the tokenizers library, an unknown token waits for the next unit that is a token.
  bool has_unknown = false;
  bool unknown_is_marked = false;
  const auto add_unknown = [&] {
    if (!has_unknown) return;
    if (definition_.as_megatron) {
      add(kNoToken, unknown_is_marked);  // merges with nothing, and becomes id 0
    } else if (definition_.unknown != kNoToken) {
      add(definition_.unknown, unknown_is_marked);
    }
    has_unknown = unknown_is_marked = false;
  };
  const auto has_token = [&](unsigned char byte) { return definition_.fallback_ids[byte] != kNoToken; };
  for (std::size_t at = 0; at < part.text.size();) {
    const std::size_t begin = at;
    const bool is_marked = marks_ != nullptr && part.marks[at] != 0;
    const std::int32_t id = merger_.id_of_unit(merger_.take_unit(part.text, at));
    if (id != kNoToken) {
      add_unknown();
      add(id, is_marked);
    } else if (const auto bytes = part.text.substr(begin, at - begin);
               std::ranges::all_of(bytes, has_token)) {
      for (const unsigned char byte : bytes) add(definition_.fallback_ids[byte], is_marked);
    } else {
      if (!definition_.fuse_unknown) add_unknown();
      has_unknown = true;
      unknown_is_marked = unknown_is_marked || is_marked;
    }
  }
  add_unknown();
}

// Notes the merge of a symbol with the next, and returns it as a candidate.
inline Candidate MergeWriter::look_up(std::int32_t at) {
  Symbol& left = space_.symbols[at];
  left.rank = kNoToken;
  if (left.next < std::ssize(space_.symbols)) {
    const auto [bucket, number] = merger_.place_of(pair_of(left.id, space_.symbols[left.next].id));
    const Merger::Slot& slot = merger_.ranks_[bucket].slots[number];
    left.rank = slot.rank;
    left.joined = slot.joined;
  }
  return pair_of(left.rank, at);
}

inline void MergeWriter::join(std::int32_t at) {
  std::vector<Symbol>& symbols = space_.symbols;
  Symbol& left = symbols[at];
  Symbol& right = symbols[left.next];
  right.rank = kNoToken;
  left.id = left.joined;
  left.is_marked = left.is_marked || right.is_marked;
  left.next = right.next;
  if (left.next < std::ssize(symbols)) symbols[left.next].previous = at;
}

// For a word, a search of all candidates is quicker than a heap.
void MergeWriter::merge_few() {
  const std::vector<Symbol>& symbols = space_.symbols;
  constexpr Candidate kNone = ~Candidate{0};
  std::array<Candidate, kFewSymbols> storage;
  const std::span candidates = std::span(storage).first(symbols.size());
  for (std::int32_t at = 0; at < std::ssize(candidates); ++at) candidates[at] = look_up(at);
  while (true) {
    Candidate least = kNone;
    for (const Candidate candidate : candidates) least = std::min(least, candidate);
    if (rank_of(least) == kNoToken) return;
    const auto at = static_cast<std::int32_t>(least);
    candidates[symbols[at].next] = kNone;
    join(at);
    candidates[at] = look_up(at);
    if (const std::int32_t previous = symbols[at].previous; previous >= 0)
      candidates[previous] = look_up(previous);
  }
}

void MergeWriter::merge_many() {
  const std::vector<Symbol>& symbols = space_.symbols;
  std::vector<Candidate>& queue = space_.queue;
  std::vector<Candidate>& fresh = space_.fresh;
  const auto consider = [&](std::int32_t at) {
    if (const Candidate candidate = look_up(at); rank_of(candidate) != kNoToken) fresh.push_back(candidate);
  };
  for (std::int32_t at = 0; at < std::ssize(symbols); ++at) consider(at);

  for (std::int32_t rank = kNoToken; !queue.empty() || !fresh.empty();) {
    if (!definition_.as_megatron || queue.empty() || rank_of(queue.front()) != rank) {
      for (const Candidate candidate : fresh) {
        queue.push_back(candidate);
        std::ranges::push_heap(queue, std::greater{});
      }
      fresh.clear();
    }
    std::ranges::pop_heap(queue, std::greater{});
    const auto at = static_cast<std::int32_t>(queue.back());
    rank = rank_of(queue.back());
    queue.pop_back();
    if (symbols[at].rank != rank) continue;
    join(at);
    consider(at);
    if (symbols[at].previous >= 0) consider(symbols[at].previous);
  }
}

}  // namespace lockstep::text

#include "text/merger.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <functional>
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
constexpr int kJoinBits = 22;

// Half a cache line. Most pieces of most texts fit.
struct alignas(32) Remembered {
  using Key = std::array<std::uint64_t, 2>;
  Key key{};
  std::array<std::int32_t, 4> ids{};  // filled up with kNoToken
};

template <class Word>
std::uint64_t load_word(const char* bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

// For 1 to 15 bytes. Words that overlap cover them without a loop, and the last byte has their number.
Remembered::Key key_of(std::string_view piece, bool may_be_whole) {
  static_assert(std::endian::native == std::endian::little);
  const char* const bytes = piece.data();
  const std::size_t size = piece.size();
  const std::uint64_t tag = (2 * size + (may_be_whole ? 1 : 0)) << 56;
  if (size >= 8)
    return {load_word<std::uint64_t>(bytes), tag | load_word<std::uint64_t>(bytes + size - 8) >> 8};
  if (size >= 4)
    return {load_word<std::uint32_t>(bytes) | load_word<std::uint32_t>(bytes + size - 4) << 32, tag};
  return {load_word<std::uint8_t>(bytes) | load_word<std::uint8_t>(bytes + size / 2) << 8 |
              load_word<std::uint8_t>(bytes + size - 1) << 16,
          tag};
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

// The rank above the place: the least is the earliest merge's leftmost occurrence.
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
      cache_bits_(std::clamp(static_cast<int>(std::bit_width(definition.merges.size())), kFewestCacheBits,
                             kMostCacheBits)),
      ranks_(std::bit_ceil(definition.merges.size() * 3 / 2 + 1)),
      joins_((1 << kJoinBits) / 64),
      falls_back_alone_(definition.byte_fallback) {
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
  for (std::int32_t rank = 0; const Merge& merge : definition.merges)
    ranks_[slot_of(merge.left, merge.right)] = {merge.left, merge.right, rank++, merge.joined};
  for (std::size_t rank = 0; rank < vocabulary.merge_count(); ++rank) {
    const auto [left, right, joined] = vocabulary.merge(rank);
    std::size_t start = 0;
    const std::uint32_t bit = join_bit_of(character_before(left, left.size()).code, take_code(right, start));
    joins_[bit / 64] |= std::uint64_t{1} << bit % 64;
    if (fallback_byte_of(left) || fallback_byte_of(right)) falls_back_alone_ = false;
  }
}

inline std::size_t Merger::first_slot_of(std::int32_t left, std::int32_t right) const {
  const std::uint64_t pair = static_cast<std::uint64_t>(left) << 24 ^ static_cast<std::uint64_t>(right);
  return pair * kGoldenRatio >> 36 & (ranks_.size() - 1);
}

// The pair's slot, or the free one where it would go.
inline std::size_t Merger::slot_of(std::int32_t left, std::int32_t right) const {
  for (std::size_t at = first_slot_of(left, right);; at = (at + 1) & (ranks_.size() - 1)) {
    const Slot& slot = ranks_[at];
    if ((slot.left == left && slot.right == right) || slot.rank == kNoToken) return at;
  }
}

inline std::int32_t Merger::take_unit(std::string_view text, std::size_t& at) const {
  return definition_.byte_level ? kCodesOfBytes[static_cast<unsigned char>(text[at++])] : take_code(text, at);
}

inline std::int32_t Merger::id_of_unit(std::int32_t unit) const {
  return unit >= 0 && unit < std::ssize(unit_ids_) ? unit_ids_[unit] : kNoToken;
}

inline bool Merger::are_independent(std::int32_t before, std::int32_t after) const {
  const std::uint32_t bit = join_bit_of(before, after);
  if ((joins_[bit / 64] >> bit % 64 & 1) != 0) return false;
  // An unknown unit may be dropped, or fused with another.
  return falls_back_alone_ || (id_of_unit(before) != kNoToken && id_of_unit(after) != kNoToken);
}

void Merger::find_unmerged_tokens() const {
  const Vocabulary& vocabulary = definition_.description.vocabulary;
  std::vector<std::int32_t> ids;
  MergeWriter writer(*this, ids, nullptr);
  for (std::size_t number = 0; number < vocabulary.size(); ++number) {
    const auto [spelling, id] = vocabulary.token(number);
    const std::string text = definition_.byte_level ? bytes_of(spelling).value_or("") : std::string(spelling);
    ids.clear();
    writer.add_merged({text}, /*may_be_whole=*/false);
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
  std::vector<Remembered> cache;  // direct-mapped
  std::vector<Symbol> symbols;
  std::vector<Candidate> queue;  // a heap; entries that a merge has outdated stay in it
  std::vector<Candidate> fresh;
};

MergeWriter::Workspace& MergeWriter::workspace_for(const Merger& merger) {
  thread_local Workspace space;
  if (std::exchange(space.owner, merger.serial_) != merger.serial_)
    space.cache.assign(1 << merger.cache_bits_, {});
  return space;
}

MergeWriter::MergeWriter(const Merger& merger, std::vector<std::int32_t>& ids,
                         std::vector<std::uint8_t>* marks)
    : merger_(merger),
      definition_(merger.definition_),
      space_(workspace_for(merger)),
      ids_(ids),
      marks_(marks) {}

void MergeWriter::add_token(std::int32_t id, const Segment& segment) {
  ids_.push_back(id);
  if (marks_ != nullptr) marks_->push_back(segment.is_marked() ? 1 : 0);
}

inline void MergeWriter::add_part(const Segment& part, bool may_be_whole) {
  const std::size_t size = part.text.size();
  if (size >= sizeof(Remembered::Key) ||
      (marks_ != nullptr && !std::equal(part.marks + 1, part.marks + size, part.marks))) {
    return add_merged(part, may_be_whole);
  }
  const Remembered::Key key = key_of(part.text, may_be_whole);
  Remembered& entry = space_.cache[(key[0] ^ std::rotl(key[1] * kGoldenRatio, 23)) * kGoldenRatio >>
                                   (64 - merger_.cache_bits_)];
  if (entry.key[0] == key[0] && entry.key[1] == key[1]) {
    for (const std::int32_t id : entry.ids) {
      if (id == kNoToken) break;
      ids_.push_back(id);
      if (marks_ != nullptr) marks_->push_back(*part.marks);
    }
    return;
  }
  const auto before = std::ssize(ids_);
  add_merged(part, may_be_whole);
  if (std::ssize(ids_) - before > std::ssize(entry.ids)) return;
  entry.key = key;
  entry.ids.fill(kNoToken);
  std::copy(ids_.begin() + before, ids_.end(), entry.ids.begin());
}

void MergeWriter::add_piece(const Segment& piece) {
  if (piece.text.size() >= sizeof(Remembered::Key)) return add_long_piece(piece);
  add_part(piece, definition_.ignore_merges);
}

// It may be a whole document. Its parts that no merge can join are mostly words, which the cache knows.
void MergeWriter::add_long_piece(const Segment& piece) {
  const std::string_view text = piece.text;
  if (merger_.is_bytewise_) {
    for (const unsigned char byte : text) ids_.push_back(merger_.unit_ids_[kCodesOfBytes[byte]]);
    if (marks_ != nullptr) marks_->insert(marks_->end(), piece.marks, piece.marks + text.size());
    return;
  }
  if (const std::int32_t id = definition_.ignore_merges ? merger_.find_whole(text) : kNoToken; id != kNoToken)
    return add_token(id, piece);
  std::size_t begin = 0;
  std::size_t at = 0;
  for (std::int32_t before = merger_.take_unit(text, at); at < text.size();) {
    const std::size_t end = at;
    const std::int32_t after = merger_.take_unit(text, at);
    if (merger_.are_independent(before, after)) {
      add_part(piece.slice(begin, end), /*may_be_whole=*/false);
      begin = end;
    }
    before = after;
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
  merge();
  const std::vector<Symbol>& symbols = space_.symbols;
  for (std::int32_t at = 0; at < std::ssize(symbols); at = symbols[at].next) {
    ids_.push_back(symbols[at].id == kNoToken ? 0 : symbols[at].id);
    if (marks_ != nullptr) marks_->push_back(symbols[at].is_marked ? 1 : 0);
  }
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

void MergeWriter::merge() {
  std::vector<Symbol>& symbols = space_.symbols;
  std::vector<Candidate>& queue = space_.queue;
  std::vector<Candidate>& fresh = space_.fresh;
  const auto count = static_cast<std::int32_t>(symbols.size());
  const auto look_up = [&](std::int32_t at) {
    Symbol& left = symbols[at];
    left.rank = kNoToken;
    if (left.next == count) return;
    const Merger::Slot& slot = merger_.ranks_[merger_.slot_of(left.id, symbols[left.next].id)];
    left.rank = slot.rank;
    left.joined = slot.joined;
    if (left.rank != kNoToken) fresh.push_back(static_cast<Candidate>(left.rank) << 32 | at);
  };
  // The table is larger than the processor's caches, so look-ups that are due together wait together.
  const auto slot_at = [&](std::int32_t at) {
    return &merger_.ranks_[merger_.first_slot_of(symbols[at].id, symbols[symbols[at].next].id)];
  };
  for (std::int32_t at = 0; at + 1 < count; ++at) __builtin_prefetch(slot_at(at));
  for (std::int32_t at = 0; at < count; ++at) look_up(at);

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
    Symbol& left = symbols[at];
    if (left.rank != rank) continue;

    Symbol& right = symbols[left.next];
    right.rank = kNoToken;
    left.id = left.joined;
    left.is_marked = left.is_marked || right.is_marked;
    left.next = right.next;
    if (left.next < count) symbols[left.next].previous = at;
    if (left.previous >= 0) __builtin_prefetch(slot_at(left.previous));
    look_up(at);
    if (left.previous >= 0) look_up(left.previous);
  }
}

}  // namespace lockstep::text

#include "text/merger.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::text {
namespace {

constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr int kCacheBits = 16;

// Half a cache line. Most pieces of most texts fit.
struct alignas(32) Remembered {
  using Key = std::array<std::uint64_t, 2>;  // the piece's bytes, zeros, and its length in the last byte
  Key key{};
  std::array<std::int32_t, 4> ids{};  // filled up with kNoToken
};

// A token of the piece, at the index of its first byte, in a doubly linked list.
struct Symbol {
  std::int32_t id;
  std::int32_t rank;  // of its merge with the next; kNoToken if there is none
  std::int32_t previous;
  std::int32_t next;
};

// The rank above the place: the least is the earliest merge's leftmost occurrence.
using Candidate = std::uint64_t;
constexpr std::int32_t rank_of(Candidate candidate) { return static_cast<std::int32_t>(candidate >> 32); }

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

}  // namespace

struct Merger::Workspace {
  std::uint64_t owner = 0;
  std::vector<Remembered> cache;  // direct-mapped
  std::vector<Symbol> symbols;
  std::vector<Candidate> queue;  // a heap; entries that a merge has outdated stay in it
  std::vector<Candidate> fresh;
};

Merger::Merger(const Definition& definition)
    : definition_(definition),
      serial_(next_serial()),
      ranks_(std::bit_ceil(2 * definition.merges.size() + 1)) {
  for (std::int32_t rank = 0; const Merge& merge : definition.merges) {
    ranks_[slot_of(merge.left, merge.right)] = {merge.left, merge.right, rank++};
  }
  for (const std::int32_t id : definition.whole_pieces) whole_pieces_[definition.tokens[id]] = id;
}

// The pair's slot, or the free one where it would go.
std::size_t Merger::slot_of(std::int32_t left, std::int32_t right) const {
  const std::uint64_t pair = static_cast<std::uint64_t>(left) << 24 ^ static_cast<std::uint64_t>(right);
  for (std::size_t at = pair * kGoldenRatio >> 36;; ++at) {
    at &= ranks_.size() - 1;
    const Slot& slot = ranks_[at];
    if ((slot.left == left && slot.right == right) || slot.rank == kNoToken) return at;
  }
}

void Merger::encode(std::string_view text, std::vector<std::int32_t>& ids) const {
  if (is_bytewise()) return append_bytes(text, ids);
  thread_local Workspace own;
  Workspace& space = own;
  if (std::exchange(space.owner, serial_) != serial_) space.cache.assign(1 << kCacheBits, {});
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = end_of_piece(definition_.splitting, text, at);
    const std::string_view piece(text.data() + at, end - at);
    if (piece.size() < sizeof(Remembered::Key)) {
      append_cached(piece, space, ids);
    } else {
      append_merged(piece, space, ids);
    }
    at = end;
  }
}

void Merger::append_bytes(std::string_view text, std::vector<std::int32_t>& ids) const {
  const std::int32_t unknown = definition_.unknown.value_or(kNoToken);
  for (const unsigned char byte : text) {
    const std::int32_t id = definition_.byte_ids[byte] == kNoToken ? unknown : definition_.byte_ids[byte];
    if (id != kNoToken) ids.push_back(id);
  }
}

void Merger::append_cached(std::string_view piece, Workspace& space, std::vector<std::int32_t>& ids) const {
  // Gathered in registers: bytes that were stored one by one could not be loaded as words without a stall.
  std::uint64_t low = 0;
  std::uint64_t high = piece.size() << 56;
  for (std::size_t at = 0; at < piece.size(); ++at) {
    (at < 8 ? low : high) |= std::uint64_t{static_cast<unsigned char>(piece[at])} << at % 8 * 8;
  }
  Remembered& entry =
      space.cache[(low ^ std::rotl(high * kGoldenRatio, 23)) * kGoldenRatio >> (64 - kCacheBits)];
  if (entry.key[0] == low && entry.key[1] == high) {
    for (const std::int32_t id : entry.ids) {
      if (id == kNoToken) break;
      ids.push_back(id);
    }
    return;
  }
  const auto before = std::ssize(ids);
  append_merged(piece, space, ids);
  if (std::ssize(ids) - before > std::ssize(entry.ids)) return;
  entry.key = {low, high};
  entry.ids.fill(kNoToken);
  std::copy(ids.begin() + before, ids.end(), entry.ids.begin());
}

void Merger::append_merged(std::string_view piece, Workspace& space, std::vector<std::int32_t>& ids) const {
  if (std::ssize(piece) > Tokenizer::kLongestWord) {
    throw InputError(
        fmt::format("a word is longer than {}; break it up", format_bytes(Tokenizer::kLongestWord)));
  }
  if (!whole_pieces_.empty()) {
    if (const auto whole = whole_pieces_.find(piece); whole != whole_pieces_.end()) {
      return ids.push_back(whole->second);
    }
  }
  std::vector<Symbol>& symbols = space.symbols;
  symbols.clear();
  for (const unsigned char byte : piece) {
    const std::int32_t id = definition_.byte_ids[byte];
    const auto at = static_cast<std::int32_t>(symbols.size());
    if (id != kNoToken || definition_.unknown) symbols.push_back({id, kNoToken, at - 1, at + 1});
  }
  merge(space);
  for (std::int32_t at = 0; at < std::ssize(symbols); at = symbols[at].next) {
    ids.push_back(symbols[at].id == kNoToken ? definition_.unknown.value_or(0) : symbols[at].id);
  }
}

void Merger::merge(Workspace& space) const {
  std::vector<Symbol>& symbols = space.symbols;
  std::vector<Candidate>& queue = space.queue;
  std::vector<Candidate>& fresh = space.fresh;
  const auto count = static_cast<std::int32_t>(symbols.size());
  const auto look_up = [&](std::int32_t at) {
    Symbol& left = symbols[at];
    left.rank = left.next < count ? ranks_[slot_of(left.id, symbols[left.next].id)].rank : kNoToken;
    if (left.rank != kNoToken) fresh.push_back(static_cast<Candidate>(left.rank) << 32 | at);
  };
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
    left.id = definition_.merges[rank].joined;
    left.next = right.next;
    if (left.next < count) symbols[left.next].previous = at;
    look_up(at);
    if (left.previous >= 0) look_up(left.previous);
  }
}

}  // namespace lockstep::text

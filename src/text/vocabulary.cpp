#include "text/vocabulary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

constexpr std::int32_t kMostTokens = 1 << 22;
constexpr std::size_t kMostSpellingBytes = 128 << 20;

std::uint32_t hash_of_spelling(std::string_view spelling) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>()(spelling));
}

}  // namespace

std::int32_t checked_id(const nlohmann::json& id, std::string_view token) {
  if (!id.is_number_integer() || id < 0 || id >= kMostTokens) {
    throw InputError(fmt::format("the id {} of {} is not a whole number from 0 to {}", excerpt(id),
                                 excerpt(token), kMostTokens - 1));
  }
  return id;
}

// The spelling's slot, or the free one where it would go.
std::size_t Vocabulary::slot_of(std::string_view spelling, std::uint32_t hash) const {
  for (std::size_t at = hash;; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.number == kNoToken || (slot.hash == hash && spelling_at(tokens_[slot.number]) == spelling))
      return at;
  }
}

Vocabulary::Entry Vocabulary::store(std::string_view first, std::string_view second, std::int32_t value) {
  const std::size_t begin = bytes_.size();
  if (bytes_.append(first).append(second).size() > kMostSpellingBytes)
    throw InputError(fmt::format("its tokens and merges take over {}", format_bytes(kMostSpellingBytes)));
  return {static_cast<std::uint32_t>(begin), static_cast<std::uint32_t>(bytes_.size() - begin), value};
}

void Vocabulary::grow() {
  for (const Slot& slot : std::exchange(slots_, Table<Slot>(2 * slots_.size()))) {
    if (slot.number == kNoToken) continue;
    std::size_t at = slot.hash & (slots_.size() - 1);
    while (slots_[at].number != kNoToken) at = (at + 1) & (slots_.size() - 1);
    slots_[at] = slot;
  }
}

void Vocabulary::reserve(std::size_t file_bytes) {
  bytes_.reserve(file_bytes);
  tokens_.reserve(file_bytes / 32);
  merges_.reserve(file_bytes / 16);
}

void Vocabulary::add(std::string_view spelling, std::int32_t id) {
  if (2 * tokens_.size() >= slots_.size()) grow();
  const std::uint32_t hash = hash_of_spelling(spelling);
  Slot& slot = slots_[slot_of(spelling, hash)];
  if (slot.number == kNoToken) {
    slot = {hash, static_cast<std::int32_t>(tokens_.size())};
    tokens_.push_back(store(spelling, {}, id));
  }
  tokens_[slot.number].value = id;
}

void Vocabulary::add_merge(std::string_view left, std::string_view right) {
  merges_.push_back(store(left, right, static_cast<std::int32_t>(left.size())));
}

void Vocabulary::add_merge(std::string_view line) {
  const std::string_view left = line.substr(0, line.find(' '));
  add_merge(left, line.substr(std::min(line.size(), left.size() + 1)));
}

std::int32_t Vocabulary::find(std::string_view spelling) const {
  return find(spelling, hash_of_spelling(spelling));
}

std::int32_t Vocabulary::find(std::string_view spelling, std::uint32_t hash) const {
  const Slot& slot = slots_[slot_of(spelling, hash)];
  return slot.number == kNoToken ? kNoToken : tokens_[slot.number].value;
}

// A look-up waits for memory three times, so a batch of them goes through each stage together.
void Vocabulary::find_merges(std::size_t first_rank, std::span<Merge> ids) const {
  constexpr std::size_t kBatch = 32;
  std::vector<std::pair<std::string_view, std::uint32_t>> batch;
  const auto first_slot = [&](std::uint32_t hash) { return &slots_[hash & (slots_.size() - 1)]; };
  const auto first_entry = [&](std::uint32_t hash) {
    return &tokens_[std::max(first_slot(hash)->number, 0)];
  };
  for (std::size_t done = 0; done < ids.size();) {
    batch.clear();
    for (std::size_t at = done; at < std::min(done + kBatch, ids.size()); ++at) {
      const auto [left, right, joined] = merge(first_rank + at);
      for (const std::string_view spelling : {left, right, joined})
        __builtin_prefetch(first_slot(batch.emplace_back(spelling, hash_of_spelling(spelling)).second));
    }
    if (!tokens_.empty()) {
      for (const auto& [spelling, hash] : batch) __builtin_prefetch(first_entry(hash));
      for (const auto& [spelling, hash] : batch) __builtin_prefetch(bytes_.data() + first_entry(hash)->begin);
    }
    const auto id_at = [&](std::size_t at) { return find(batch[at].first, batch[at].second); };
    for (std::size_t at = 0; at < batch.size(); at += 3)
      ids[done++] = {id_at(at), id_at(at + 1), id_at(at + 2)};
  }
}

}  // namespace lockstep::text

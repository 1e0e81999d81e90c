#include "infer/prefix_cache.hpp"

#include <algorithm>

namespace lockstep::infer {
namespace {

Index common_length(PrefixCache::IdSpan prompt, PrefixCache::IdSpan other) {
  return std::ranges::mismatch(prompt.first(prompt.size() - 1), other).in2 - other.begin();
}

}  // namespace

Index PrefixCache::rotation_at(Index length) const {
  if (capacity_.longest_short == 0 || length <= capacity_.longest_short) return 0;
  return capacity_.is_dynamic ? length : 1;
}

Index PrefixCache::in_common(IdSpan prompt, IdSpan other) const {
  return rotation_at(std::ssize(prompt)) == rotation_at(std::ssize(other)) ? common_length(prompt, other) : 0;
}

Index PrefixCache::in_common(IdSpan prompt, const Slot& slot) const {
  return slot.rotation == rotation_at(std::ssize(prompt)) ? common_length(prompt, slot.ids) : 0;
}

model::PrefixCopy PrefixCache::find(IdSpan prompt, std::int32_t to) const {
  const auto offer_of = [&](std::int32_t from) -> model::PrefixCopy {
    const Slot& slot = slots_[from];
    Index common = in_common(prompt, slot);
    if (capacity_.is_recurrent && common < slot.length) {
      common = common < slot.snapshot ? 0 : slot.snapshot;
      from += static_cast<std::int32_t>(capacity_.slots);
    }
    if (common == 0 || slot.overwritten > std::max<Index>(common - capacity_.window, 0)) return {to, to, 0};
    return {from, to, static_cast<std::int32_t>(common)};
  };
  model::PrefixCopy best = offer_of(to);
  for (std::int32_t from = 0; from < std::ssize(slots_); ++from)
    best = std::ranges::max(best, offer_of(from), {}, &model::PrefixCopy::positions);
  return best;
}

void PrefixCache::begin(IdSpan prompt, const model::PrefixCopy& copy) {
  slots_[copy.to] = {{prompt.begin(), prompt.begin() + copy.positions},
                     rotation_at(std::ssize(prompt)),
                     copy.positions > 0 ? slots_[copy.from % capacity_.slots].overwritten : 0,
                     copy.positions};
}

void PrefixCache::add(const Token& token) {
  Slot& slot = slots_[token.slot];
  if (rotation_at(token.length) == slot.rotation) slot.ids.push_back(token.id);
  ++slot.length;
  if (capacity_.window > 0)
    slot.overwritten = std::max(slot.overwritten, token.position + 1 - capacity_.window - capacity_.tokens);
}

Index PrefixCache::best_snapshot(IdSpan prompt, Index reused, std::span<const IdSpan> others) const {
  std::vector<Index> shared;
  shared.reserve(slots_.size() + others.size());
  for (const Slot& slot : slots_) shared.push_back(in_common(prompt, slot));
  for (const IdSpan other : others) shared.push_back(in_common(prompt, other));
  std::ranges::sort(shared, std::greater());
  Index best = reused;
  for (Index users = 0, most = 0; const Index positions : shared) {
    const Index saved = ++users * (positions - reused);
    if (positions < reused + kWorthSharing || saved <= most) continue;
    most = saved;
    best = positions;
  }
  return best;
}

model::PrefixCopy PrefixCache::take_snapshot(std::int32_t slot) {
  slots_[slot].snapshot = slots_[slot].length;
  return {slot, static_cast<std::int32_t>(slot + capacity_.slots),
          static_cast<std::int32_t>(slots_[slot].length)};
}

}  // namespace lockstep::infer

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

model::PrefixCopy PrefixCache::find(IdSpan prompt, std::int32_t to) const {
  const auto offer_of = [&](std::int32_t from) -> model::PrefixCopy {
    const Slot& slot = slots_[from];
    const Index common =
        slot.rotation == rotation_at(std::ssize(prompt)) ? common_length(prompt, slot.ids) : 0;
    const bool has_window = slot.overwritten <= std::max<Index>(common - capacity_.window, 0);
    return {from, to, has_window ? static_cast<std::int32_t>(common) : 0};
  };
  model::PrefixCopy best = offer_of(to);
  for (std::int32_t from = 0; from < std::ssize(slots_); ++from)
    best = std::ranges::max(best, offer_of(from), {}, &model::PrefixCopy::positions);
  return best;
}

void PrefixCache::begin(IdSpan prompt, const model::PrefixCopy& copy) {
  slots_[copy.to] = {{prompt.begin(), prompt.begin() + copy.positions},
                     rotation_at(std::ssize(prompt)),
                     copy.positions > 0 ? slots_[copy.from].overwritten : 0};
}

void PrefixCache::add(const Token& token) {
  Slot& slot = slots_[token.slot];
  if (rotation_at(token.length) == slot.rotation) slot.ids.push_back(token.id);
  if (capacity_.window > 0)
    slot.overwritten = std::max(slot.overwritten, token.position + 1 - capacity_.window - capacity_.tokens);
}

}  // namespace lockstep::infer

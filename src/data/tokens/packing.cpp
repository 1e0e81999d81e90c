#include "data/tokens/packing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

// Whether cutting would leave an example something to predict.
bool has_early_target(const Dataset& dataset, Index entry, Index sequence) {
  const Index first = dataset.index().tokens_of(entry).begin;
  for (Index t = 1; t <= sequence; ++t) {
    if (dataset.is_predicted(first + t)) return true;
  }
  return false;
}

// Calls place(example, sample) for each example that is packed, both counted from 0.
template <class Place>
Packing pack(const Dataset& dataset, Range entries, Index sequence, bool cuts, Place place) {
  const IndexFile& index = dataset.index();
  index.verify(entries);
  Packing packing;
  std::map<Index, std::vector<std::uint32_t>, std::greater<>> by_size;
  for (std::uint32_t example = 0; example < entries.size(); ++example) {
    const Index size = index.length(entries.begin + example) - 1;
    packing.longest = std::max(packing.longest, size + 1);
    if (size > sequence) {
      const bool is_cut = cuts && has_early_target(dataset, entries.begin + example, sequence);
      ++(is_cut ? packing.cut : packing.too_long);
      if (!is_cut) continue;
    }
    if (size > 0) by_size[std::min(size, sequence)].push_back(example);
  }

  std::map<Index, std::vector<std::uint32_t>> by_room;  // the samples that are not full
  for (const auto& [size, examples] : by_size) {
    for (const std::uint32_t example : examples) {
      auto best = by_room.lower_bound(size);
      if (best == by_room.end())
        best = by_room.try_emplace(sequence, 1, static_cast<std::uint32_t>(packing.samples++)).first;
      const Index room = best->first - size;
      const std::uint32_t sample = best->second.back();
      best->second.pop_back();
      if (best->second.empty()) by_room.erase(best);
      if (room > 0) by_room[room].push_back(sample);
      place(example, sample);
    }
    packing.examples += std::ssize(examples);
    packing.positions += std::ssize(examples) * size;
  }
  return packing;
}

void check_count(const IndexFile& index, Range entries) {
  if (entries.size() < kNone) return;
  throw InputError(fmt::format("{} has over 2^32 examples; cut it into parts, and blend them", index.path()));
}

}  // namespace

Packing plan_packing(const Dataset& dataset, Range entries, Index sequence, bool cuts_long_examples) {
  check_count(dataset.index(), entries);
  return pack(dataset, entries, sequence, cuts_long_examples, [](std::uint32_t, std::uint32_t) {});
}

PackedExamples::PackedExamples(Reader reader, Range entries, const IndexMemory& memory)
    : reader_(std::move(reader)), entries_(entries) {
  check_count(reader_.dataset->index(), entries);
  index_ = memory((1 + 2 * entries.size()) * Index{sizeof(std::uint32_t)}, [&](std::byte* bytes) {
    auto* const links = reinterpret_cast<std::uint32_t*>(bytes);
    std::uint32_t* const next = links + 1;
    std::uint32_t* const first = next + entries.size();
    std::fill_n(next, 2 * entries.size(), kNone);
    const auto place = [&](std::uint32_t example, std::uint32_t sample) {
      next[example] = std::exchange(first[sample], example);
    };
    links[0] = static_cast<std::uint32_t>(
        pack(*reader_.dataset, entries, reader_.sequence, reader_.cuts_long_examples, place).samples);
  });
  links_ = reinterpret_cast<const std::uint32_t*>(index_.get());
}

void PackedExamples::read(Index number, const Sample& sample) const {
  const std::uint32_t* const next = links_ + 1;
  const std::uint32_t* const first = next + entries_.size();
  std::int32_t at = 0;
  for (std::uint32_t example = first[number]; example != kNone; example = next[example]) {
    const Range tokens = reader_.dataset->index().tokens_of(entries_.begin + example);
    const auto size = static_cast<std::int32_t>(std::min(tokens.size() - 1, reader_.sequence));
    reader_.read(tokens.begin, sample.inputs.subspan(at, size));
    reader_.read(tokens.begin + 1, sample.targets.subspan(at, size));
    for (std::int32_t t = 0; t < size; ++t) {
      if (!reader_.dataset->is_predicted(tokens.begin + 1 + t)) sample.targets[at + t] = kNoTarget;
      sample.positions[at + t] = t;
      sample.first_visible[at + t] = at;
    }
    at += size;
  }
  // Padding sees only itself, which is the least work for attention.
  for (; at < reader_.sequence; ++at) {
    sample.inputs[at] = sample.positions[at] = 0;
    sample.targets[at] = kNoTarget;
    sample.first_visible[at] = at;
  }
}

}  // namespace lockstep::data

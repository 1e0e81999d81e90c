#include "data/tokens/packing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

// The positions that an example's entries take, which are no more than `most` together. Of a pair that is
// cut, each keeps half, and what the other leaves.
std::array<Index, 2> sizes_of(const Dataset& dataset, Index entry, Index most) {
  const Index first = dataset.index().length(entry) - 1;
  const Index second = dataset.has_pairs() ? dataset.index().length(entry + 1) - 1 : 0;
  const Index kept = std::min(first, std::max(most / 2, most - second));
  return {kept, std::min(second, most - kept)};
}

// Whether cutting would leave each entry of an example something to predict.
bool has_early_targets(const Dataset& dataset, Index entry, Index sequence) {
  const std::array<Index, 2> sizes = sizes_of(dataset, entry, sequence);
  for (Index side = 0; side < dataset.entries_per_example(); ++side) {
    const Index first = dataset.index().tokens_of(entry + side).begin;
    Index t = 1;
    while (t <= sizes[side] && !dataset.is_predicted(first + t)) ++t;
    if (t > sizes[side]) return false;
  }
  return true;
}

// Calls place(example, sample) for each example that is packed, both counted from 0.
template <class Place>
Packing pack(const Dataset& dataset, Range entries, Index sequence, bool cuts,
             const std::vector<bool>& left_out, Place place) {
  const IndexFile& index = dataset.index();
  index.verify(entries);
  Packing packing;
  std::map<Index, std::vector<std::uint32_t>, std::greater<>> by_size;
  const Index each = dataset.entries_per_example();
  for (std::uint32_t example = 0; example < entries.size() / each; ++example) {
    if (!left_out.empty() && left_out[example]) continue;
    const Index entry = entries.begin + each * example;
    const Index size = index.length(entry) + (each > 1 ? index.length(entry + 1) : 0) - each;
    packing.longest = std::max(packing.longest, size + 1);
    if (size > sequence) {
      const bool is_cut = cuts && has_early_targets(dataset, entry, sequence);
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
  return pack(dataset, entries, sequence, cuts_long_examples, {}, [](std::uint32_t, std::uint32_t) {});
}

PackedExamples::PackedExamples(Reader reader, Range entries, const IndexMemory& memory,
                               const std::vector<bool>& left_out)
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
        pack(*reader_.dataset, entries, reader_.sequence, reader_.cuts_long_examples, left_out, place)
            .samples);
  });
  links_ = reinterpret_cast<const std::uint32_t*>(index_.get());
}

void PackedExamples::mark_examples(Index number, std::vector<bool>& flags) const {
  const std::uint32_t* const next = links_ + 1;
  for (std::uint32_t example = next[entries_.size() + number]; example != kNone; example = next[example])
    flags[example] = true;
}

void PackedExamples::read(Index number, const Sample& sample) const {
  const std::uint32_t* const next = links_ + 1;
  const std::uint32_t* const first = next + entries_.size();
  const Dataset& dataset = *reader_.dataset;
  const Index each = dataset.entries_per_example();
  std::ranges::fill(sample.pairs, -1);
  auto pair = sample.pairs.begin();
  std::int32_t at = 0;
  for (std::uint32_t example = first[number]; example != kNone; example = next[example]) {
    const Index entry = entries_.begin + each * example;
    const std::array<Index, 2> sizes = sizes_of(dataset, entry, reader_.sequence);
    for (Index side = 0; side < each; ++side) {
      const Index begin = dataset.index().tokens_of(entry + side).begin;
      const auto size = static_cast<std::int32_t>(sizes[side]);
      reader_.read(begin, sample.inputs.subspan(at, size));
      reader_.read(begin + 1, sample.targets.subspan(at, size));
      for (std::int32_t t = 0; t < size; ++t) {
        if (!dataset.is_predicted(begin + 1 + t)) sample.targets[at + t] = kNoTarget;
        sample.positions[at + t] = t;
        sample.first_visible[at + t] = at;
      }
      if (dataset.has_pairs() && std::ranges::count(sample.targets.subspan(at, size), kNoTarget) == size) {
        throw InputError(fmt::format("{} is damaged: a reply of pair {} has nothing to predict; {}",
                                     dataset.mask().value().path(), entry / 2 + 1, kRestore));
      }
      at += size;
    }
    if (pair != sample.pairs.end()) *pair++ = static_cast<std::int32_t>(reader_.first_pair + example);
  }
  // Padding sees only itself, which is the least work for attention.
  for (; at < reader_.sequence; ++at) {
    sample.inputs[at] = sample.positions[at] = 0;
    sample.targets[at] = kNoTarget;
    sample.first_visible[at] = at;
  }
}

}  // namespace lockstep::data

#include "data/tokens/megatron_order.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/error.hpp"
#include "data/tokens/numpy.hpp"

namespace lockstep::data {
namespace {

constexpr Index kMostRows = std::numeric_limits<std::uint32_t>::max();

[[noreturn]] void refuse_size(const Dataset& dataset, Index requested) {
  throw SettingError(
      "data.order",
      fmt::format("needs an index of over 2^32 rows for {} samples of {}; use the stream order, "
                  "which needs none",
                  requested, dataset.bin().path()));
}

template <class Item>
void shuffle_in_two(std::span<Item> items, Index first_part, std::mt19937& random) {
  numpy::shuffle(items.first(first_part), random);
  numpy::shuffle(items.subspan(first_part), random);
}

}  // namespace

// Halves round to even, and the training split absorbs what rounding adds or loses.
std::array<Index, 4> split_entries(Index count, const std::array<double, 3>& shares) {
  const double total = shares[0] + shares[1] + shares[2];
  const auto size_of = [&](double share) { return std::llrint(share / total * static_cast<double>(count)); };
  const Index test = count - size_of(shares[2]);
  return {0, std::max<Index>(test - size_of(shares[1]), 0), test, count};
}

MegatronSamples::MegatronSamples(Reader reader, Range entries, Index requested, std::uint32_t seed,
                                 const IndexMemory& memory)
    : reader_(std::move(reader)), entries_(entries) {
  if (requested > kMostRows) refuse_size(*reader_.dataset, requested);
  const Index sequence = reader_.sequence;
  const Index tokens = reader_.dataset->index().tokens_of(entries).size();
  const Index epochs = ceil_div(requested * sequence + 1, tokens);
  count_ = whole_windows(epochs * tokens, sequence);
  if (count_ > kMostRows || epochs > kMostRows / entries.size()) refuse_size(*reader_.dataset, requested);

  // A last epoch of which less than 80% is needed stays apart, so that all the others are seen whole.
  const Index before_last = whole_windows((epochs - 1) * tokens, sequence);
  const auto most = static_cast<Index>(0.8 * static_cast<double>(whole_windows(tokens, sequence)));
  last_epoch_apart_ = epochs > 1 && requested - before_last < most;
  early_count_ = last_epoch_apart_ ? before_last : 0;

  const Index visits = epochs * entries.size();
  const Index start_bytes = count_ * Index{sizeof(Place)};
  index_ = memory(start_bytes + visits * Index{sizeof(std::uint32_t)}, [&](std::byte* bytes) {
    build(std::span(reinterpret_cast<Place*>(bytes), count_),
          std::span(reinterpret_cast<std::uint32_t*>(bytes + start_bytes), visits), seed);
  });
  starts_ = reinterpret_cast<const Place*>(index_.get());
  visits_ = reinterpret_cast<const std::uint32_t*>(index_.get() + start_bytes);
}

// Megatron shuffles the samples' numbers; shuffling their starts in the same way saves that array.
void MegatronSamples::build(std::span<Place> starts, std::span<std::uint32_t> visits,
                            std::uint32_t seed) const {
  reader_.dataset->index().verify(entries_);
  for (auto epoch = visits.begin(); epoch != visits.end(); epoch += entries_.size())
    std::iota(epoch, epoch + entries_.size(), 0U);

  std::mt19937 random(seed);
  shuffle_in_two(visits, last_epoch_apart_ ? std::ssize(visits) - entries_.size() : 0, random);
  find_starts(starts, visits);
  shuffle_in_two(starts, early_count_, random);
}

void MegatronSamples::find_starts(std::span<Place> starts, std::span<const std::uint32_t> visits) const {
  // Looking up a batch of lengths first lets their cache misses overlap.
  constexpr Index kBatch = 256;
  std::array<Index, kBatch> lengths{};
  const IndexFile& index = reader_.dataset->index();
  auto start = starts.begin();
  Index offset = 0;  // of the next start, from the beginning of this visit
  for (Index batch = 0; start != starts.end(); ++batch) {
    const Range some = piece_of(std::ssize(visits), kBatch, batch);
    for (Index at = 0; at < some.size(); ++at)
      lengths[at] = index.length(entries_.begin + visits[some.begin + at]);
    for (Index at = 0; at < some.size(); ++at) {
      for (; offset < lengths[at] && start != starts.end(); offset += reader_.sequence)
        *start++ = {static_cast<std::uint32_t>(some.begin + at), static_cast<std::uint32_t>(offset)};
      offset -= lengths[at];
    }
  }
}

void MegatronSamples::read(Index number, const Sample& sample) const {
  const Place start = starts_[number];
  read_from(start.visit, start.offset, sample.inputs);
  read_from(start.visit, Index{start.offset} + 1, sample.targets);
  reader_.mark_documents(sample);
}

void MegatronSamples::read_from(Index visit, Index offset, std::span<std::int32_t> ids) const {
  for (; !ids.empty(); ++visit, offset = 0) {
    const Range entry = reader_.dataset->index().tokens_of(entries_.begin + visits_[visit]);
    const Index taken = std::min(entry.size() - offset, std::ssize(ids));
    reader_.read(entry.begin + offset, ids.first(taken));
    ids = ids.subspan(taken);
  }
}

}  // namespace lockstep::data

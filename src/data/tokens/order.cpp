#include "data/tokens/order.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/tokens/megatron_order.hpp"
#include "data/tokens/reader.hpp"
#include "data/tokens/rest_of_epoch.hpp"

namespace lockstep::data {
namespace {

using SampleList = std::vector<std::unique_ptr<Samples>>;

// The first counts[p] samples of each part p, one part after another.
class Heads final : public Samples {
 public:
  Heads(SampleList parts, const std::vector<Index>& counts) : parts_(std::move(parts)), ends_(counts.size()) {
    std::partial_sum(counts.begin(), counts.end(), ends_.begin());
  }

  Index count() const override { return ends_.empty() ? 0 : ends_.back(); }
  void read(Index number, const Sample& sample) const override {
    const Index part = part_of(number);
    parts_[part]->read(number - (part == 0 ? 0 : ends_[part - 1]), sample);
  }
  Index part_of(Index number) const override {
    return std::ranges::upper_bound(ends_, number) - ends_.begin();
  }

 private:
  SampleList parts_;
  std::vector<Index> ends_;
};

// Some samples, with others in place of those that have these `numbers`.
class Spliced final : public Samples {
 public:
  Spliced(std::unique_ptr<Samples> usual, Range numbers, std::unique_ptr<Samples> others)
      : usual_(std::move(usual)), numbers_(numbers), others_(std::move(others)) {}

  Index count() const override { return usual_->count(); }
  void read(Index number, const Sample& sample) const override {
    if (number < numbers_.begin || number >= numbers_.end) return usual_->read(number, sample);
    others_->read(number - numbers_.begin, sample);
  }

 private:
  std::unique_ptr<Samples> usual_;
  Range numbers_;
  std::unique_ptr<Samples> others_;
};

RandomKey stream_key(const DatasetPosition& position, const Sampling& sampling) {
  return position.place < 0 ? sampling.key : sampling.key.at("part").at(position.place);
}

Reader reader_of(const Corpus& corpus, const Part& part, const Sampling& sampling) {
  return {part.dataset,       sampling.sequence,           sampling.vocabulary,
          corpus.documents(), corpus.cuts_long_examples(), part.first_pair};
}

std::vector<double> weights_of(const std::vector<DatasetPosition>& blend) {
  std::vector<double> weights(blend.size());
  std::ranges::transform(blend, weights.begin(), &DatasetPosition::weight);
  return weights;
}

std::unique_ptr<Samples> open_stream(const Reader& reader, const Part& part, const DatasetPosition& position,
                                     const Sampling& sampling, const IndexMemory& memory) {
  std::unique_ptr<Samples> samples;
  if (reader.dataset->has_mask()) {
    samples = std::make_unique<PackedExamples>(reader, part.entries, memory);
  } else {
    samples = std::make_unique<Windows>(reader, part.tokens);
  }
  const RandomKey key = stream_key(position, sampling);
  samples = std::make_unique<Epochs>(std::move(samples), key);
  if (position.samples >= position.rest_end) return samples;
  return std::make_unique<Spliced>(std::move(samples), Range{position.rest_begin, position.rest_end},
                                   open_rest_of_epoch(reader, part, position, key, memory));
}

std::unique_ptr<Samples> open_megatron(const Reader& reader, const Part& part,
                                       const DatasetPosition& position, const Sampling& sampling,
                                       const IndexMemory& memory) {
  auto samples = std::make_unique<MegatronSamples>(reader, part.entries, position.ordered,
                                                   static_cast<std::uint32_t>(sampling.seed), memory);
  return std::make_unique<Epochs>(std::move(samples), sampling.key.at(std::max<Index>(position.place, 0)),
                                  Epochs::First::as_given);
}

void add(Packing& sum, const Packing& more) {
  sum.samples += more.samples;
  sum.examples += more.examples;
  sum.positions += more.positions;
  sum.too_long += more.too_long;
  sum.cut += more.cut;
  sum.longest = std::max(sum.longest, more.longest);
}

Counts counts_of(const Corpus& corpus, const Part& part, Index sequence) {
  Counts counts{.samples = whole_windows(part.tokens.size(), sequence), .tokens = part.tokens.size()};
  if (part.dataset->has_mask()) {
    counts.packing = plan_packing(*part.dataset, part.entries, sequence, corpus.cuts_long_examples());
    counts.samples = counts.packing.samples;
    counts.tokens = counts.packing.positions + counts.packing.examples * part.dataset->entries_per_example();
  }
  // Megatron's windows run on from one epoch into the next, so a single token will do.
  counts.empty_parts =
      (corpus.order() == Order::megatron ? part.tokens.empty() : counts.samples == 0) ? 1 : 0;
  return counts;
}

}  // namespace

std::vector<Counts> count_samples(const comm::Communicator& ranks, const Corpus& corpus, Split split,
                                  Index sequence) {
  constexpr std::string_view kAwaited = "rank 0 to count the samples";
  std::vector<Counts> parts(corpus.parts(split).size());
  ranks.on_root(kAwaited, [&] {
    for (std::size_t at = 0; at < parts.size(); ++at)
      parts[at] = counts_of(corpus, corpus.parts(split)[at], sequence);
  });
  ranks.broadcast(std::as_writable_bytes(std::span(parts)), 0, kAwaited);
  return parts;
}

Counts total_of(std::span<const Counts> parts) {
  Counts total;
  for (const Counts& part : parts) {
    total.samples += part.samples;
    total.tokens += part.tokens;
    total.empty_parts += part.empty_parts;
    add(total.packing, part.packing);
  }
  return total;
}

std::vector<DatasetPosition> unread_blend(const Corpus& corpus, Split split) {
  const std::vector<Part>& parts = corpus.parts(split);
  std::vector<DatasetPosition> blend;
  for (Index at = 0; at < std::ssize(parts); ++at) {
    const std::vector<double>& weights = corpus.source(split).weights;
    blend.push_back({.prefix = parts[at].prefix,
                     .weight = weights.empty() ? 1 : weights[at],
                     .place = parts.size() == 1 ? -1 : at});
  }
  return blend;
}

Picker picker_of(Order order, const std::vector<DatasetPosition>& blend, Index horizon,
                 const IndexMemory& memory) {
  if (order == Order::stream || blend.size() == 1) return stream_picker(weights_of(blend));
  return megatron_picker(weights_of(blend), horizon, memory);
}

void request_megatron_orders(std::vector<DatasetPosition>& blend, bool is_weighted, Index requested) {
  const std::vector<Index> requests =
      is_weighted ? megatron_requests(weights_of(blend), requested) : std::vector{requested};
  for (std::size_t at = 0; at < blend.size(); ++at) {
    if (blend[at].ordered == 0) blend[at].ordered = std::max<Index>(blend[at].samples + requests[at], 1);
  }
}

void count_examples_left(const comm::Communicator& ranks, const Corpus& corpus, const Sampling& sampling,
                         Position& position) {
  constexpr std::string_view kAwaited = "rank 0 to count the examples that are left";
  for (std::size_t at = 0; at < position.blend.size(); ++at) {
    const Part& part = corpus.parts(Split::train)[at];
    DatasetPosition& own = position.blend[at];
    if (!part.dataset->has_mask() || own.earlier.empty() || own.samples > own.rest_begin) continue;
    Index left = 0;
    ranks.on_root(kAwaited, [&] {
      left = count_rest_of_examples(reader_of(corpus, part, sampling), part, own, stream_key(own, sampling));
    });
    own.samples = own.rest_begin = own.rest_end - std::min(ranks.max(left, kAwaited), own.epoch);
    for (Reshuffle& reshuffle : own.reshuffles) reshuffle.from = own.samples;
  }
}

std::unique_ptr<Blend> open_samples(const Corpus& corpus, Split split, const Sampling& sampling,
                                    const IndexMemory& memory, Position position) {
  if (position.blend.empty()) position.blend = unread_blend(corpus, split);
  const bool megatron = corpus.order() == Order::megatron;
  const bool is_weighted = !corpus.source(split).weights.empty();
  if (megatron) {
    request_megatron_orders(
        position.blend, is_weighted,
        std::max(sampling.requested, position.samples > 0 ? sampling.horizon : 0) - position.samples);
  }
  SampleList opened;
  Index count = 0;
  for (std::size_t at = 0; at < position.blend.size(); ++at) {
    const Part& part = corpus.parts(split)[at];
    opened.push_back((megatron ? open_megatron : open_stream)(reader_of(corpus, part, sampling), part,
                                                              position.blend[at], sampling, memory));
    count += megatron && is_weighted ? position.blend[at].ordered : opened.back()->count();
  }
  Picker picker = picker_of(corpus.order(), position.blend,
                            std::max(sampling.requested, sampling.horizon) - position.blend_start, memory);
  return std::make_unique<Blend>(std::move(position), std::move(opened), std::move(picker), count);
}

std::vector<PairSet> open_pairs(const Corpus& corpus, const Sampling& sampling, const IndexMemory& memory) {
  std::vector<PairSet> sets;
  for (const Split split : kSplits) {
    if (split == Split::test && corpus.is_divided()) break;  // the stream order never reads it
    for (const Part& part : corpus.parts(split)) {
      const Dataset& dataset = *part.dataset;
      if (!dataset.has_pairs() || part.entries.empty()) continue;
      const std::optional<Content> recorded = dataset.recorded_content();
      const std::string identity =
          fmt::format("{} {} {}-{} {} {}", dataset.manifest().value().checksum,
                      recorded ? recorded->mask : dataset.mask_checksum({0, dataset.tokens()}),
                      part.entries.begin, part.entries.end, sampling.sequence, corpus.cuts_long_examples());
      sets.push_back(
          {corpus.key(split),
           part.prefix,
           RandomKey().at(identity).bits(),
           {part.first_pair, part.first_pair + part.entries.size() / 2},
           std::make_shared<PackedExamples>(reader_of(corpus, part, sampling), part.entries, memory)});
    }
  }
  return sets;
}

std::unique_ptr<Samples> open_distinct(const Corpus& corpus, Split split, const Sampling& sampling,
                                       Index most, const IndexMemory& memory) {
  const std::vector<DatasetPosition> blend = unread_blend(corpus, split);
  SampleList opened;
  std::vector<std::size_t> used;
  std::vector<double> weights;
  for (std::size_t at = 0; at < blend.size(); ++at) {
    const Part& part = corpus.parts(split)[at];
    opened.push_back(open_stream(reader_of(corpus, part, sampling), part, blend[at], sampling, memory));
    if (opened.back()->count() == 0 || blend[at].weight == 0) continue;
    used.push_back(at);
    weights.push_back(blend[at].weight);
  }
  const std::vector<Index> shares = used.empty() ? std::vector<Index>() : stream_picker(weights).counts(most);
  std::vector<Index> counts(blend.size());
  for (std::size_t at = 0; at < used.size(); ++at)
    counts[used[at]] = std::min(shares[at], opened[used[at]]->count());
  return std::make_unique<Heads>(std::move(opened), counts);
}

std::unique_ptr<Samples> open_part(const Corpus& corpus, const Part& part, const Sampling& sampling,
                                   const IndexMemory& memory) {
  return open_stream(reader_of(corpus, part, sampling), part, {}, sampling, memory);
}

}  // namespace lockstep::data

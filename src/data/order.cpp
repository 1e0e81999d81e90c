#include "data/order.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "data/blend.hpp"
#include "data/megatron_order.hpp"
#include "data/stream.hpp"

namespace lockstep::data {
namespace {

using SampleList = std::vector<std::unique_ptr<Samples>>;

Reader reader_of(const Corpus& corpus, const Part& part, const Sampling& sampling) {
  return {part.dataset, sampling.sequence, sampling.vocabulary, corpus.documents()};
}

std::unique_ptr<Samples> open_stream(const Corpus& corpus, Split split, const Sampling& sampling,
                                     const IndexMemory& memory) {
  const std::vector<Part>& parts = corpus.parts(split);
  SampleList opened;
  std::vector<double> weights;
  Index count = 0;
  for (Index at = 0; at < std::ssize(parts); ++at) {
    const Reader reader = reader_of(corpus, parts[at], sampling);
    std::unique_ptr<Samples> samples;
    if (reader.dataset->has_mask()) {
      samples = std::make_unique<PackedExamples>(reader, parts[at].entries, memory);
    } else {
      samples = std::make_unique<Windows>(reader, parts[at].tokens);
    }
    if (parts.size() == 1) return std::make_unique<Epochs>(std::move(samples), sampling.key);
    if (samples->count() == 0) continue;
    count += samples->count();
    weights.push_back(corpus.source(split).weights[at]);
    opened.push_back(std::make_unique<Epochs>(std::move(samples), sampling.key.at("part").at(at)));
  }
  return std::make_unique<Blend>(std::move(opened), stream_picker(weights), count);
}

std::unique_ptr<Samples> open_megatron(const Corpus& corpus, Split split, const Sampling& sampling,
                                       const IndexMemory& memory) {
  const auto open_part = [&](Index at, Index requested) {
    const Part& part = corpus.parts(split)[at];
    auto samples = std::make_unique<MegatronSamples>(reader_of(corpus, part, sampling), part.entries,
                                                     std::max<Index>(requested, 1),
                                                     static_cast<std::uint32_t>(sampling.seed), memory);
    return std::make_unique<Epochs>(std::move(samples), sampling.key.at(at), Epochs::First::as_given);
  };
  const std::vector<double>& weights = corpus.source(split).weights;
  if (weights.empty()) return open_part(0, sampling.requested);

  const std::vector<Index> requests = megatron_requests(weights, sampling.requested);
  SampleList opened;
  for (Index at = 0; at < std::ssize(requests); ++at) opened.push_back(open_part(at, requests[at]));
  const Index count = std::accumulate(requests.begin(), requests.end(), Index{0});
  return std::make_unique<Blend>(std::move(opened),
                                 megatron_picker(weights, std::max(count, sampling.horizon), memory), count);
}

void add(Packing& sum, const Packing& more) {
  sum.samples += more.samples;
  sum.examples += more.examples;
  sum.positions += more.positions;
  sum.too_long += more.too_long;
  sum.longest = std::max(sum.longest, more.longest);
}

}  // namespace

Census take_census(const Corpus& corpus, Split split, Index sequence) {
  Census census;
  for (Index at = 0; at < std::ssize(corpus.parts(split)); ++at) {
    const Part& part = corpus.parts(split)[at];
    Index samples = whole_windows(part.tokens.size(), sequence);
    if (part.dataset->has_mask()) {
      const Packing packing = plan_packing(part.dataset->index(), part.entries, sequence);
      add(census.packing, packing);
      samples = packing.samples;
    }
    census.samples += samples;
    // Megatron's windows run on from one epoch into the next, so a single token will do.
    const bool is_empty = corpus.order() == Order::megatron ? part.tokens.empty() : samples == 0;
    if (is_empty && census.empty_parts++ == 0) census.first_empty = at;
  }
  return census;
}

std::unique_ptr<Samples> open_samples(const Corpus& corpus, Split split, const Sampling& sampling,
                                      const IndexMemory& memory) {
  const auto open = corpus.order() == Order::stream ? open_stream : open_megatron;
  return open(corpus, split, sampling, memory);
}

}  // namespace lockstep::data

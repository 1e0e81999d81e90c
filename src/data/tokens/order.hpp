#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "core/random.hpp"
#include "data/blend.hpp"
#include "data/samples.hpp"
#include "data/tokens/corpus.hpp"
#include "data/tokens/packing.hpp"

// From a split of the corpus to its samples, in the order that data.order names.
namespace lockstep::data {

// What a part holds, or a whole split.
struct Counts {
  Index samples = 0;      // in one epoch
  Index tokens = 0;       // but those of examples that are left out
  Index empty_parts = 0;  // which give no sample
  Packing packing;        // of the parts with a loss mask
};

// Collective: one rank counts each part for all. It takes constant time, except that it reads the lengths of
// instruction data.
std::vector<Counts> count_samples(const comm::Communicator& ranks, const Corpus& corpus, Split split,
                                  Index sequence);
Counts total_of(std::span<const Counts> parts);

struct Sampling {
  Index sequence = 0;
  Index vocabulary = 0;
  RandomKey key;  // of the stream order, and of the megatron order past its end

  // For the megatron order:
  Index seed = 0;       // below 2^32
  Index requested = 1;  // the run's samples that it is made for
  Index horizon = 0;    // how many samples will be read, which changes nothing but speed
};

// A split's parts with their weights and places, before their first sample.
std::vector<DatasetPosition> unread_blend(const Corpus& corpus, Split split);

// The picker that `order` has for a blend. It is quick for the first `horizon` samples.
Picker picker_of(Order order, const std::vector<DatasetPosition>& blend, Index horizon,
                 const IndexMemory& memory = unshared_index);

// Gives each part that has no megatron order yet its share of the `requested` samples.
void request_megatron_orders(std::vector<DatasetPosition>& blend, bool is_weighted, Index requested);

// Collective. Where the rest of an epoch of instruction data is about to begin, continue_at() has estimated
// its samples. This moves the position so that the epoch ends with the last example.
void count_examples_left(const comm::Communicator& ranks, const Corpus& corpus, const Sampling& sampling,
                         Position& position);

// Every number from the position's on can be read, or from 0 without one. No part may be empty. The result
// may outlive `corpus`.
std::unique_ptr<Blend> open_samples(const Corpus& corpus, Split split, const Sampling& sampling,
                                    const IndexMemory& memory = unshared_index, Position position = {});

// Of every part that a run may come to read, whatever its length and its validations.
std::vector<PairSet> open_pairs(const Corpus& corpus, const Sampling& sampling,
                                const IndexMemory& memory = unshared_index);

// For an evaluation: those of the stream order's first `most` samples that are no repeats, from 0 to
// count() - 1. Empty parts are left out.
std::unique_ptr<Samples> open_distinct(const Corpus& corpus, Split split, const Sampling& sampling,
                                       Index most, const IndexMemory& memory = unshared_index);

// In the stream order that it would have alone.
std::unique_ptr<Samples> open_part(const Corpus& corpus, const Part& part, const Sampling& sampling,
                                   const IndexMemory& memory = unshared_index);

}  // namespace lockstep::data

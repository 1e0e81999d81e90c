#pragma once

#include <memory>

#include "core/random.hpp"
#include "data/corpus.hpp"
#include "data/packing.hpp"
#include "data/samples.hpp"

// From a split of the corpus to its samples, in the order that data.order names.
namespace lockstep::data {

// What a split holds, over all its parts.
struct Census {
  Index samples = 0;      // in one epoch
  Index empty_parts = 0;  // which give no sample
  Index first_empty = 0;
  Packing packing;  // of the parts with a loss mask
};

// Takes constant time, except that it reads the lengths of instruction data.
Census take_census(const Corpus& corpus, Split split, Index sequence);

struct Sampling {
  Index sequence = 0;
  Index vocabulary = 0;
  RandomKey key;  // of the stream order, and of the megatron order past its end

  // For the megatron order:
  Index seed = 0;       // below 2^32
  Index requested = 1;  // the order depends on it
  Index horizon = 0;    // how many samples will be read, which changes nothing but speed
};

// Every number from 0 on can be read, also beyond count(). Empty parts are left out, and there must be
// another. The result may outlive `corpus`.
std::unique_ptr<Samples> open_samples(const Corpus& corpus, Split split, const Sampling& sampling,
                                      const IndexMemory& memory = unshared_index);

}  // namespace lockstep::data

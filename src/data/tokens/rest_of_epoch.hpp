#pragma once

#include <memory>

#include "data/position.hpp"
#include "data/tokens/corpus.hpp"
#include "data/tokens/reader.hpp"

// The stream order's samples for the rest of an epoch in which model.sequence has changed. They follow from
// the position's earlier samples, whose orders are played again. `key` is that of the part's epochs.
namespace lockstep::data {

// Examples that the epoch has not had are packed anew, so none comes twice and none is lost. A window of text
// must be consecutive, or a longer one would teach nothing more: those that have the fewest tokens in common
// with the earlier samples come, and in that order.
std::unique_ptr<Samples> open_rest_of_epoch(const Reader& reader, const Part& part,
                                            const DatasetPosition& position, RandomKey key,
                                            const IndexMemory& memory);

// The samples that the examples which are left take.
Index count_rest_of_examples(const Reader& reader, const Part& part, const DatasetPosition& position,
                             RandomKey key);

}  // namespace lockstep::data

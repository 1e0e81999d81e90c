#pragma once

#include <map>
#include <span>
#include <string>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "data/position.hpp"
#include "data/tokens/checksums.hpp"
#include "data/tokens/order.hpp"

namespace lockstep::data {

// Collective. Reads every id and the mask, with the ranks and their threads sharing the work. Throws
// InputError if the ids are not those that PREFIX.json records.
Content scan_content(const comm::Communicator& ranks, const Dataset& dataset);

// Collective. Writes PREFIX.sums for a dataset that `lockstep prepare` did not give one.
void write_checksums(const comm::Communicator& ranks, const std::string& prefix);

// Collective. Where a new run on `corpus` begins. It scans the datasets that have no PREFIX.sums, unless
// `scanned`, which is Position::scanned of an earlier job, knows their files.
Position first_position(const comm::Communicator& ranks, const Corpus& corpus,
                        std::span<const Counts> training, Index sequence, Index seed,
                        const std::map<std::string, std::string>& scanned, const Log& log);

}  // namespace lockstep::data

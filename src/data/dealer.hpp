#pragma once

#include <cstddef>
#include <vector>

#include "comm/communicator.hpp"
#include "data/chunk.hpp"

namespace lockstep::data {

// Deals rank 0's chunks out to the ranks, in proportion to their threads, and collects what they make of
// them. Its construction, deal() and collect() are collective.
class Dealer {
 public:
  // Keeps a reference.
  Dealer(const comm::Communicator& ranks, int threads);

  // How many chunks keep every thread busy for a round.
  std::size_t round_size() const { return owners_.size(); }

  // Returns this rank's share of rank 0's chunks.
  std::vector<Chunk> deal(std::vector<Chunk> all);
  // Returns to rank 0 the results of all the chunks that were last dealt, in their order.
  std::vector<EncodedChunk> collect(std::vector<EncodedChunk> mine) const;

 private:
  const comm::Communicator& ranks_;
  std::vector<int> owners_;  // the rank of each chunk of a round
  std::size_t dealt_ = 0;
};

}  // namespace lockstep::data

#pragma once

#include <cstddef>
#include <vector>

#include "comm/communicator.hpp"
#include "prepare/chunk.hpp"

namespace lockstep::prepare {

// Scatters rank 0's chunks over a group of ranks, in proportion to their threads, and gathers what they make
// of them. Its construction, scatter() and gather() are collective.
class ChunkExchange {
 public:
  // Keeps a reference.
  ChunkExchange(const comm::Communicator& ranks, int threads);

  // How many chunks keep every thread busy for a round.
  std::size_t round_size() const { return owners_.size(); }

  // Returns this rank's share of rank 0's chunks.
  std::vector<Chunk> scatter(std::vector<Chunk> all);
  // Returns to rank 0 the results of all the chunks that were last scattered, in their order.
  std::vector<EncodedChunk> gather(std::vector<EncodedChunk> mine) const;

 private:
  const comm::Communicator& ranks_;
  std::vector<int> owners_;  // the rank of each chunk of a round
  std::size_t scattered_ = 0;
};

}  // namespace lockstep::prepare

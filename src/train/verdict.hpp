#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "core/index.hpp"

// Who is wrong when an audit's results differ. It speaks of workers: the ranks that compute micro-batches
// together, which are one copy of the model with its experts.
namespace lockstep::train {

// The workers in a ring, each of which takes the micro-batch of the one `shift` places on. Those beyond
// `size`, which lack a full share of micro-batches, always take their own.
struct WorkerRing {
  Index size;

  Index batch_of(Index worker, Index shift) const { return worker < size ? (worker + shift) % size : worker; }
  Index worker_of(Index batch, Index shift) const { return batch_of(batch, size - shift); }
  // Of an audit's repeats, in turn. The first is `to_next_node` if that leaves a choice.
  std::vector<Index> shifts(Index to_next_node) const;
};

// What one round has given.
struct RoundResults {
  Index shift = 0;
  std::vector<std::uint64_t> checksums;  // [the workers whose micro-batch it is, passes]
};

struct Verdict {
  std::map<Index, Index> first_wrong_pass;  // of each worker that is at fault
  std::map<Index, Index> undecided;         // likewise, of those in a disagreement that nothing decides

  bool all_agree() const { return first_wrong_pass.empty() && undecided.empty(); }
};

// A worker is at fault if it contradicts itself, or two others that agree.
Verdict judge_rounds(std::span<const RoundResults> rounds, WorkerRing ring, Index passes);

}  // namespace lockstep::train

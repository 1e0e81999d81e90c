#include "train/verdict.hpp"

#include <algorithm>

namespace lockstep::train {
namespace {

// One result for a micro-batch.
struct Vote {
  Index worker;
  std::span<const std::uint64_t> checksums;

  bool agrees_with(const Vote& other) const { return std::ranges::equal(checksums, other.checksums); }
};

void blame(std::map<Index, Index>& workers, const Vote& vote, const Vote& other) {
  if (vote.agrees_with(other)) return;
  const Index pass = std::ranges::mismatch(vote.checksums, other.checksums).in1 - vote.checksums.begin();
  Index& first = workers.emplace(vote.worker, pass).first->second;
  first = std::min(first, pass);
}

void judge_votes(std::span<const Vote> votes, Verdict& verdict) {
  bool contradicts_itself = false;
  const Vote* confirmed = nullptr;
  for (const Vote& vote : votes) {
    for (const Vote& other : votes) {
      if (vote.worker != other.worker) {
        if (vote.agrees_with(other)) confirmed = &vote;
      } else if (!vote.agrees_with(other)) {
        blame(verdict.first_wrong_pass, vote, other);
        contradicts_itself = true;
      }
    }
  }
  if (contradicts_itself) return;
  for (const Vote& vote : votes) {
    if (confirmed != nullptr) {
      blame(verdict.first_wrong_pass, vote, *confirmed);
    } else {
      for (const Vote& other : votes) blame(verdict.undecided, vote, other);
    }
  }
}

}  // namespace

// After a third worker, or in its place, the first two try again.
std::vector<Index> WorkerRing::shifts(Index to_next_node) const {
  if (size < 2) return {0};
  if (size == 2) return {1, 0, 1};
  const Index first = std::min(to_next_node, size / 2);
  return {first, 2 * first < size ? 2 * first : first + 1, 0, first};
}

Verdict judge_rounds(std::span<const RoundResults> rounds, WorkerRing ring, Index passes) {
  Verdict verdict;
  std::vector<Vote> votes(rounds.size());
  for (Index batch = 0; batch * passes < std::ssize(rounds.front().checksums); ++batch) {
    std::ranges::transform(rounds, votes.begin(), [&](const RoundResults& round) {
      return Vote{ring.worker_of(batch, round.shift),
                  std::span(round.checksums).subspan(batch * passes, passes)};
    });
    judge_votes(votes, verdict);
  }
  return verdict;
}

}  // namespace lockstep::train

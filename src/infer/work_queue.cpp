#include "infer/work_queue.hpp"

#include <algorithm>

namespace lockstep::infer {
namespace {

// Behind a row that does not end, the others must not fill the memory.
constexpr Index kMostWaitingBytes = Index{1} << 30;

}  // namespace

std::vector<Task> WorkQueue::take(Index unfinished, Index recent) {
  const auto [rows, samples, teams, batch] = sizes_;
  // Beyond its batch a team holds a reserve, which lasts until it hears from rank 0 again. Towards the end
  // that shrinks, and then the batch does, so that the teams finish together.
  const Index reserve = std::min(batch + 2 * recent, (rows.end - taken_) / (4 * teams));
  const Index share = ceil_div(rows.end - finished(), teams);
  const Index wanted = waiting_bytes_ < kMostWaitingBytes ? std::min(batch + reserve, share) : 0;
  std::vector<Task> tasks;
  while (unfinished < wanted && taken_ < rows.end) {
    if (taken_ == rows.begin || taken_ % samples == 0) record_ = read_();
    // A prompt's samples stay together where they can, since each team must compute it.
    const Index count = std::min({samples - taken_ % samples, share - unfinished, wanted});
    tasks.push_back({{taken_, taken_ + count}, record_});
    taken_ += count;
    unfinished += count;
  }
  return tasks;
}

void WorkQueue::finish(Index row, std::string line) {
  waiting_bytes_ += std::ssize(line);
  waiting_.emplace(row, std::move(line));
  while (const auto next = waiting_.extract(written_)) {
    write_(next.mapped());
    waiting_bytes_ -= std::ssize(next.mapped());
    ++written_;
  }
}

}  // namespace lockstep::infer

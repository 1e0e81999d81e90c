#include "comm/pending.hpp"

#include <thread>

namespace lockstep::comm {

bool Pending::test() {
  if (requests_.empty()) return true;
  int done = 0;
  MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  if (done != 0) requests_.clear();
  return done != 0;
}

// MPI's blocking calls spin through their time slice, which is 200 times slower when ranks share a core.
void Pending::wait(std::string_view /*awaited*/) {
  while (!test()) std::this_thread::yield();
}

}  // namespace lockstep::comm

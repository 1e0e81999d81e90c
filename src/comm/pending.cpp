#include "comm/pending.hpp"

#include <thread>

#include "comm/world.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::comm {

bool Pending::test() {
  if (requests_.empty()) return true;
  int done = 0;
  MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  if (done != 0) requests_.clear();
  return done != 0;
}

// MPI's blocking calls spin through their time slice, which is 200 times slower when ranks share a core.
void Pending::wait(std::string_view awaited) {
  constexpr double kSecondsBetweenChecks = 0.05;
  double next_check = kSecondsBetweenChecks;
  for (const Stopwatch waiting; !test(); std::this_thread::yield()) {
    const double waited = waiting.seconds();
    if (waited < next_check) continue;
    check_for_hang(awaited, waited);
    next_check = waited + kSecondsBetweenChecks;
  }
}

}  // namespace lockstep::comm

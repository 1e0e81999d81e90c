#include "comm/pending.hpp"

#include "comm/waiting.hpp"

namespace lockstep::comm {

bool Pending::test() {
  if (requests_.empty()) return true;
  int done = 0;
  MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  if (done != 0) requests_.clear();
  return done != 0;
}

void Pending::wait(std::string_view awaited) {
  wait_until(awaited, [this] { return test(); });
}

}  // namespace lockstep::comm

#include "comm/mpi_network.hpp"

#include <algorithm>
#include <utility>

#include "core/stopwatch.hpp"

namespace lockstep::comm {

bool MpiNetwork::Queue::take() {
  int done = 0;
  MPI_Test(&requests_[taken_], &done, MPI_STATUS_IGNORE);
  if (done != 0 && ++taken_ == requests_.size()) {
    requests_.clear();
    taken_ = 0;
  }
  return done != 0;
}

bool MpiNetwork::Queue::take_all() {
  while (!requests_.empty() && take()) continue;
  return requests_.empty();
}

void MpiNetwork::send(Vector<const std::byte> bytes, int to, int channel) {
  MPI_Isend(bytes.data, static_cast<int>(bytes.size), MPI_BYTE, to, channel, ranks_.handle(),
            sends_[channel].add());
}

void MpiNetwork::receive(Memory bytes, int from, int channel) {
  MPI_Irecv(bytes.data, static_cast<int>(bytes.size), MPI_BYTE, from, channel, ranks_.handle(),
            receives_[channel].add());
}

// MPI has no call for this, but a look for a message that nobody sends does it. Over TCP one look moves a few
// kilobytes, and does not tell whether more are waiting; but one that moved some takes longer than the rest.
void MpiNetwork::progress() {
  constexpr double kMostSeconds = 1e-3;
  constexpr int kIdleLooks = 2;
  const Stopwatch watch;
  double before = 0;
  for (int idle = 0; idle < kIdleLooks && before < kMostSeconds;) {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, kChannels, ranks_.handle(), &found, MPI_STATUS_IGNORE);
    const double after = watch.seconds();
    const double look = after - std::exchange(before, after);
    // It drifts up, so that one lucky look does not set the standard for good.
    idle_look_ = std::min(look, idle_look_ * 1.001);
    idle = look < 3 * idle_look_ + 1e-6 ? idle + 1 : 0;
  }
}

}  // namespace lockstep::comm

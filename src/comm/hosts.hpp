#pragma once

#include "comm/communicator.hpp"

namespace lockstep::comm {

struct Host {
  int number = 0;            // of its first rank
  bool known_to_mpi = true;  // if not, MPI has no shared windows for its ranks
};

// Collective. Where MPI puts every rank on a host of its own, as MPICH 5 does over UCX, it asks the system.
Host find_host(const Communicator& ranks);

}  // namespace lockstep::comm

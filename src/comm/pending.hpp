#pragma once

#include <mpi.h>

#include <string_view>
#include <vector>

namespace lockstep::comm {

// Messages in flight. Their buffers belong to MPI until wait() returns. It can be used again afterwards, and
// keeps its capacity, so that a step allocates nothing.
class Pending {
 public:
  // Where MPI should store one more request.
  MPI_Request* add() { return &requests_.emplace_back(); }

  // Lets MPI move the messages along, and tells whether all have arrived.
  bool test();

  // `awaited` completes "waiting for ...", in the report of a rank that hangs.
  void wait(std::string_view awaited);

 private:
  std::vector<MPI_Request> requests_;
};

}  // namespace lockstep::comm

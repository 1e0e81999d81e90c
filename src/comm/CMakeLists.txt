# Free of MPI and Kokkos, so that threads can stand in for ranks.
lockstep_library(protocol
  SOURCES topology.cpp protocol/all_gather.cpp protocol/allreduce.cpp protocol/arithmetic.cpp
          protocol/engine.cpp protocol/reduce_scatter.cpp
  PUBLIC lockstep_ops)

lockstep_library(comm
  SOURCES collectives.cpp communicator.cpp mpi_network.cpp pending.cpp shared_memory.cpp transport.cpp
          watchdog.cpp window.cpp world.cpp
  PUBLIC lockstep_protocol lockstep_backend MPI::MPI_CXX)

lockstep_library(comm
  SOURCES communicator.cpp pending.cpp world.cpp
  PUBLIC lockstep_core MPI::MPI_CXX)

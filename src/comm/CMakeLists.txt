lockstep_library(comm
  SOURCES communicator.cpp pending.cpp shared_memory.cpp watchdog.cpp world.cpp
  PUBLIC lockstep_core MPI::MPI_CXX)

add_subdirectory(protocol)

lockstep_library(comm
  SOURCES all_to_all.cpp axes.cpp communicator.cpp mailbox.cpp pipe.cpp transport.cpp watchdog.cpp window.cpp
          world.cpp gpu/link.cpp gpu/mpi_link.cpp gpu/stream_collectives.cpp
  PUBLIC lockstep_protocol lockstep_backend MPI::MPI_CXX
  PRIVATE ${CMAKE_DL_LIBS})

# A library of its own, so that the other files compile alike for both programs.
if(TARGET lockstep_nccl)
  lockstep_library(nccl_link SOURCES gpu/nccl_link.cpp PRIVATE lockstep_comm lockstep_nccl)
  target_link_libraries(lockstep_comm PRIVATE lockstep_nccl_link)
else()
  target_sources(lockstep_comm PRIVATE gpu/no_nccl.cpp)
  # An object of its own, which tests/gpu replaces.
  set_source_files_properties(gpu/no_nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

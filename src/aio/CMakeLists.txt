lockstep_library(aio
  SOURCES scratch_file.cpp thread_queue.cpp
  PUBLIC lockstep_core
  PRIVATE Threads::Threads)

if(TARGET lockstep_liburing)
  target_sources(lockstep_aio PRIVATE uring_queue.cpp)
  target_link_libraries(lockstep_aio PRIVATE lockstep_liburing)
else()
  target_sources(lockstep_aio PRIVATE no_uring.cpp)
endif()

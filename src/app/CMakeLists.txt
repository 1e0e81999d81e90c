add_executable(lockstep
  main.cpp)
target_link_libraries(lockstep PRIVATE
  lockstep_input
  lockstep_batch
  lockstep_comm)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
install(TARGETS lockstep)

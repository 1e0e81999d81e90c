add_executable(lockstep
  options.cpp
  main.cpp)
target_link_libraries(lockstep PRIVATE
  lockstep_input
  lockstep_batch
  Boost::program_options
  lockstep_data
  lockstep_comm)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
install(TARGETS lockstep)

add_executable(lockstep
  options.cpp
  prepare.cpp
  inspect.cpp
  train.cpp
  main.cpp)
target_link_libraries(lockstep PRIVATE
  lockstep_input
  lockstep_train
  lockstep_batch
  Boost::program_options
  lockstep_store
  lockstep_data
  lockstep_comm)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
if(Kokkos_ENABLE_CUDA)
  set_target_properties(lockstep PROPERTIES OUTPUT_NAME lockstep-cuda)
endif()
install(TARGETS lockstep)

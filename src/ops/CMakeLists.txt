# Declarations only: kokkos-backends defines them.
add_library(lockstep_ops INTERFACE)
target_link_libraries(lockstep_ops INTERFACE lockstep_core)

find_package(Kokkos REQUIRED)

# Declares a library whose sources include Kokkos, and so go through nvcc in a CUDA build.
function(lockstep_kokkos_library name)
  lockstep_library(${name} ${ARGN})
  target_link_libraries(lockstep_${name} PRIVATE Kokkos::kokkos)
endfunction()

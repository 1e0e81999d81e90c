# The optimiser weighs what it inlines against the size of the whole file, so kernels are compiled one by one.
set(CMAKE_UNITY_BUILD OFF)

add_subdirectory(portable)

# lockstep_backend defines what src/ops declares: NVIDIA's libraries or the CPU's vector kernels, over the
# Kokkos ones.
include(host/families/choose.cmake)
if(simd_targets)
  find_package(hwy 1.0 CONFIG QUIET)
  if(NOT hwy_FOUND)
    message(WARNING "Highway 1.0 or later was not found, so this build has only the portable kernels, which "
                    "are many times slower. Install it (libhwy-dev), or add it to CMAKE_PREFIX_PATH.")
    set(family generic)
    unset(simd_targets)
  endif()
endif()
if(Kokkos_ENABLE_CUDA)
  add_subdirectory(cuda)
else()
  add_subdirectory(host)
endif()

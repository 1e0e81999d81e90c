# Without this component, a CUDA Kokkos would take over the compilation of every file.
find_package(Kokkos REQUIRED OPTIONAL_COMPONENTS separable_compilation)

if(Kokkos_ENABLE_CUDA)
  # These programs cannot start without a GPU driver, so they stand beside the CPU ones.
  set(CMAKE_EXECUTABLE_SUFFIX -cuda)
  include(cmake/Cuda.cmake)
endif()

if(Kokkos_ENABLE_CUDA AND Kokkos_CXX_COMPILER_ID STREQUAL NVIDIA)
  # Kokkos's launcher hands nvcc those commands that carry Kokkos's flags.
  find_program(Kokkos_COMPILE_LAUNCHER kokkos_launch_compiler HINTS ${Kokkos_DIR}/../../../bin REQUIRED)
  find_program(Kokkos_NVCC_WRAPPER nvcc_wrapper HINTS ${Kokkos_DIR}/../../../bin REQUIRED)
  set(LOCKSTEP_NVCC_LAUNCHER ${Kokkos_COMPILE_LAUNCHER} ${Kokkos_NVCC_WRAPPER} ${CMAKE_CXX_COMPILER})
  set(CMAKE_CXX_LINKER_LAUNCHER ${LOCKSTEP_NVCC_LAUNCHER})
endif()

# Declares a library whose sources include Kokkos, and so go through nvcc in a CUDA build.
function(lockstep_kokkos_library name)
  lockstep_library(${name} ${ARGN})
  target_link_libraries(lockstep_${name} PRIVATE Kokkos::kokkos)
  if(LOCKSTEP_NVCC_LAUNCHER)
    # A Kokkos that needs C++20 raises the standard again. --ftz flushes denormals as the host's threads do, so
    # that an update has the same bits on both; Kokkos 3's wrapper would hand it to the host's compiler.
    set_target_properties(lockstep_${name} PROPERTIES
      CXX_COMPILER_LAUNCHER "env;NVCC_APPEND_FLAGS=--ftz=true;${LOCKSTEP_NVCC_LAUNCHER}"
      CXX_STANDARD 17)
    # --fmad=false is the device's -ffp-contract=off.
    target_compile_options(lockstep_${name} PRIVATE --fmad=false --expt-relaxed-constexpr)
    if(Kokkos_VERSION VERSION_LESS 3.5)
      # Skips Kokkos's own 16-bit type, which today's CUDA cannot compile.
      target_compile_definitions(lockstep_${name} PRIVATE KOKKOS_CUDA_HALF_HPP_)
    endif()
  endif()
endfunction()

# Sets `family` to the processor family and `simd_targets` to Highway's names for its instruction sets, if
# this build can have vector kernels.
if(Kokkos_ENABLE_CUDA)
  return()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(family x86_64)
  set(simd_targets AVX2 AVX3)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(family aarch64)
  set(simd_targets NEON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "riscv64")
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19)
    set(family riscv64)
    set(simd_targets RVV)
  else()
    message(WARNING "The RISC-V vector kernels need clang 19 or newer, so this build has only the portable "
                    "ones. Set CC and CXX to it, and remove ${PROJECT_BINARY_DIR}.")
  endif()
endif()

# What tests/ports/run builds for another processor: the tests of the kernels and of the shared-memory
# protocol, and the program.
cmake_minimum_required(VERSION 3.21)
project(lockstep_ports LANGUAGES C CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(PROJECT_SOURCE_DIR ${root})
include(${root}/cmake/Compiler.cmake)

# The wrappers that would report these cannot run here.
set(libraries ${CMAKE_SYSROOT}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
set(MPI_CXX_COMPILER "" CACHE FILEPATH "")
set(MPI_SKIP_COMPILER_WRAPPER ON)
set(MPI_CXX_HEADER_DIR ${CMAKE_SYSROOT}/usr/include/${CMAKE_LIBRARY_ARCHITECTURE}/mpich CACHE PATH "")
set(MPI_CXX_LIB_NAMES mpich CACHE STRING "")
set(MPI_mpich_LIBRARY ${libraries}/libmpich.so CACHE FILEPATH "")
set(HDF5_ROOT ${libraries}/hdf5/mpich)
set(LOCKSTEP_TESTS OFF)
add_subdirectory(${root} lockstep EXCLUDE_FROM_ALL)

# From source, since lld rejects the exception tables that g++ wrote into Debian's archive for riscv64.
add_subdirectory(${CMAKE_SYSROOT}/usr/src/googletest googletest EXCLUDE_FROM_ALL)
target_compile_options(gtest PRIVATE -w)
file(GLOB kernel_tests CONFIGURE_DEPENDS ${root}/tests/unit/*kernels_test.cpp)
add_executable(port-tests main.cpp ${kernel_tests} ${root}/tests/unit/float16_test.cpp
  ${root}/tests/unit/protocol_test.cpp ${root}/tests/support/amx_model.cpp ${root}/tests/support/matrices.cpp)
target_include_directories(port-tests PRIVATE ${root}/tests ${root}/kokkos-backends)
target_link_libraries(port-tests PRIVATE lockstep_backend lockstep_protocol gmock)

# The kernels are optimised as they are shipped, and the tests because emulation is slow. The rest is not.
foreach(target lockstep_portable lockstep_backend lockstep_protocol port-tests)
  target_compile_options(${target} PRIVATE -O2)
endforeach()

# clang 22 rejects a format string within fmt 10's chrono.h, which Debian 13 has.
foreach(target lockstep_logging lockstep_megatron)
  target_compile_definitions(${target} PRIVATE FMT_CONSTEVAL=)
endforeach()

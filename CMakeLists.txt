cmake_minimum_required(VERSION 3.21)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests" ON)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
option(LOCKSTEP_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Kokkos.cmake)

# From the bottom up: a folder links only to those before it.
add_subdirectory(src/core)
add_subdirectory(src/ops)
add_subdirectory(kokkos-backends)
add_subdirectory(src/comm)
add_subdirectory(src/text)
add_subdirectory(src/data)
add_subdirectory(src/store)
add_subdirectory(src/batch)
add_subdirectory(src/model)
add_subdirectory(src/optim)
add_subdirectory(src/zero)
add_subdirectory(src/train)
add_subdirectory(src/input)
add_subdirectory(src/app)
add_subdirectory(tools/kernel-benchmark)

install(DIRECTORY jobs DESTINATION share/lockstep USE_SOURCE_PERMISSIONS PATTERN .shellcheckrc EXCLUDE)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

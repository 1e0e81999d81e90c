# Writes the directory of an installed Kokkos to the file `found`, or fails if it is not of this VARIANT.
cmake_minimum_required(VERSION 3.21)
project(find_kokkos LANGUAGES CXX)

find_package(Kokkos REQUIRED OPTIONAL_COMPONENTS separable_compilation)

if(Kokkos_ENABLE_CUDA)
  set(variant cuda)
elseif(Kokkos_ENABLE_HIP OR Kokkos_ENABLE_SYCL)
  set(variant other)
elseif(Kokkos_ENABLE_OPENMP)
  set(variant openmp)
elseif(Kokkos_DEVICES STREQUAL SERIAL)
  set(variant serial)
endif()
if(Kokkos_VERSION VERSION_LESS 3.4 OR NOT "${variant}" STREQUAL "${VARIANT}")
  message(FATAL_ERROR "${Kokkos_DIR} has version ${Kokkos_VERSION} for ${Kokkos_DEVICES}")
endif()
file(WRITE ${PROJECT_BINARY_DIR}/found ${Kokkos_DIR})

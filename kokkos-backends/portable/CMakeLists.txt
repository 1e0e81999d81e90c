lockstep_kokkos_library(portable
  SOURCES attention.cpp cached_attention.cpp device.cpp elementwise.cpp matmul.cpp norm.cpp rotary.cpp tokens.cpp
  PUBLIC lockstep_ops)
target_include_directories(lockstep_portable PUBLIC ${PROJECT_SOURCE_DIR}/kokkos-backends)
if(NOT Kokkos_ENABLE_CUDA)
  target_compile_options(lockstep_portable PRIVATE $<$<CONFIG:Release>:-O3>)
endif()

lockstep_kokkos_library(portable
  SOURCES attention.cpp cached_attention.cpp convolution.cpp device.cpp elementwise.cpp matmul.cpp norm.cpp
          delta_rule.cpp integer_sum.cpp muon.cpp one_bit.cpp passes.cpp rotary.cpp routing.cpp scores.cpp
          short_convolution.cpp sinks.cpp tokens.cpp update.cpp checksum.cpp
  PUBLIC lockstep_ops)
target_include_directories(lockstep_portable PUBLIC ${PROJECT_SOURCE_DIR}/kokkos-backends)

# The CUDA back end has memory and streams of its own, and compiles the first four without nvcc.
if(NOT Kokkos_ENABLE_CUDA)
  target_sources(lockstep_portable PRIVATE host_update.cpp library_attention.cpp library_kernels.cpp region.cpp
    host_runtime.cpp)
  # A rehearsal spends its time in these two.
  set_source_files_properties(attention.cpp matmul.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
  # These have no tuned version. The options change no result, and let their loops become vector code.
  set_source_files_properties(host_update.cpp muon.cpp one_bit.cpp convolution.cpp PROPERTIES COMPILE_OPTIONS
    "-fno-math-errno;-fno-trapping-math;$<$<CONFIG:Release>:-O3>")
endif()

# Host code that calls NVIDIA's libraries: nvcc sees none of it.
lockstep_library(backend
  SOURCES fused_attention.cpp kernels.cpp products.cpp runtime.cpp
          ../portable/host_update.cpp ../portable/library_attention.cpp ../portable/library_kernels.cpp
          instruction_sets.cpp ../portable/region.cpp
  PUBLIC lockstep_ops
  PRIVATE lockstep_portable CUDA::cublasLt CUDA::cudart ${CMAKE_DL_LIBS})
set_source_files_properties(../portable/host_update.cpp PROPERTIES COMPILE_OPTIONS
  "-fno-math-errno;-fno-trapping-math;$<$<CONFIG:Release>:-O3>")
# The portable kernels find their memory and streams here.
target_link_libraries(lockstep_portable PRIVATE lockstep_backend)

if(TARGET lockstep_cudnn)
  target_sources(lockstep_backend PRIVATE attention_graph.cpp)
  target_link_libraries(lockstep_backend PRIVATE lockstep_cudnn)
  # Nearly all of it runs once for a shape, and optimising it takes minutes.
  set_source_files_properties(attention_graph.cpp PROPERTIES COMPILE_OPTIONS -O0)
else()
  target_sources(lockstep_backend PRIVATE no_cudnn.cpp)
endif()

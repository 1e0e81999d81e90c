# The sources in simd/ are compiled once for each instruction set. Highway enables it by pragma inside that
# set's namespace only, so no wide instruction can leak into an inline function that the linker shares.
set(simd_sources attention_backward.cpp attention_forward.cpp elementwise.cpp kernels.cpp loss.cpp matmul.cpp norm.cpp pack.cpp rotary.cpp tile.cpp)
list(TRANSFORM simd_sources PREPEND simd/)
foreach(target AVX2 AVX3)
  add_library(lockstep_simd_${target} OBJECT ${simd_sources})
  target_link_libraries(lockstep_simd_${target} PRIVATE lockstep_portable hwy::hwy)
  target_compile_definitions(lockstep_simd_${target} PRIVATE
    HWY_BASELINE_TARGETS=HWY_${target} HWY_COMPILE_ONLY_STATIC)
  target_compile_options(lockstep_simd_${target} PRIVATE $<$<CONFIG:Release>:-O3> -fno-math-errno)
  list(APPEND simd_objects $<TARGET_OBJECTS:lockstep_simd_${target}>)
endforeach()

lockstep_kokkos_library(backend
  SOURCES select.cpp workers.cpp ${simd_objects}
  PUBLIC lockstep_ops
  PRIVATE lockstep_portable)

# The sources in simd/ are compiled once for each instruction set. Highway enables it by pragma inside that
# set's namespace only, so no wide instruction can leak into an inline function that the linker shares.
set(simd_sources attention_backward.cpp attention_forward.cpp cached_attention.cpp combine.cpp elementwise.cpp
  embedding.cpp few_rows.cpp gemm_block.cpp integer_sum.cpp loss.cpp matmul.cpp norm.cpp pack.cpp quantised.cpp
  rotary.cpp tile.cpp update.cpp delta_rule.cpp short_convolution.cpp int16.cpp)
list(TRANSFORM simd_sources PREPEND simd/)
foreach(target GENERIC ${simd_targets})
  add_library(lockstep_simd_${target} OBJECT ${simd_sources})
  target_link_libraries(lockstep_simd_${target} PRIVATE lockstep_portable)
  # These change no result, and let loops become vector code where they can.
  target_compile_options(lockstep_simd_${target} PRIVATE -fno-math-errno -fno-trapping-math -fopenmp-simd
    $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
  if(target STREQUAL GENERIC)
    target_compile_definitions(lockstep_simd_${target} PRIVATE LOCKSTEP_GENERIC_VECTORS)
  else()
    target_link_libraries(lockstep_simd_${target} PRIVATE hwy::hwy)
    target_compile_definitions(lockstep_simd_${target} PRIVATE
      HWY_BASELINE_TARGETS=HWY_${target} HWY_COMPILE_ONLY_STATIC)
    target_compile_options(lockstep_simd_${target} PRIVATE $<$<CONFIG:Release>:-O3>)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT family STREQUAL x86_64)
    # Or else g++ moves loads up before it allocates registers, and then spills the sums.
    target_compile_options(lockstep_simd_${target} PRIVATE -fno-schedule-insns)
  endif()
  if(LOCKSTEP_SANITIZE AND simd_targets AND target STREQUAL GENERIC)
    # The same sources are checked for the other targets, which run many times as fast.
    target_compile_options(lockstep_simd_${target} PRIVATE -fno-sanitize=all)
  elseif(LOCKSTEP_SANITIZE)
    # Checking each vector's lifetime and each pointer in the unrolled loops makes compiling 15 times as slow.
    # Reads and writes out of bounds are still found.
    target_compile_options(lockstep_simd_${target} PRIVATE
      -O1 -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,object-size,pointer-overflow)
  endif()
  list(APPEND simd_objects $<TARGET_OBJECTS:lockstep_simd_${target}>)
endforeach()

lockstep_kokkos_library(backend
  SOURCES families/${family}.cpp select.cpp workers.cpp ${simd_objects}
  PUBLIC lockstep_ops
  PRIVATE lockstep_portable)

if(family STREQUAL aarch64)
  target_sources(lockstep_simd_NEON PRIVATE simd/bf16.cpp)
elseif(family STREQUAL ppc64le)
  # The warning is about AltiVec's vectors of bool, but clang gives it for any comparison of vectors.
  target_compile_options(lockstep_simd_VSX PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-altivec-src-compat>)
endif()
if(NOT family STREQUAL x86_64)
  return()
endif()

# Sites often pair a new compiler with the system's old assembler.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[int main() { asm("vdpbf16ps %zmm0, %zmm1, %zmm2; tilezero %tmm0"); }]]
  LOCKSTEP_BF16_INSTRUCTIONS)
if(LOCKSTEP_BF16_INSTRUCTIONS)
  target_sources(lockstep_simd_AVX3 PRIVATE simd/bf16.cpp)
  target_sources(lockstep_backend PRIVATE amx.cpp)
  target_compile_definitions(lockstep_backend PRIVATE LOCKSTEP_BF16_INSTRUCTIONS)
else()
  message(WARNING "The assembler lacks AVX-512 BF16 or AMX, so this build multiplies bf16 in fp32. "
                  "Load binutils 2.36 or newer, and remove ${PROJECT_BINARY_DIR}.")
endif()

find_package(GTest CONFIG REQUIRED)

# Every library of the program, so that a new folder's tests need no change here.
get_target_property(libraries lockstep LINK_LIBRARIES)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
lockstep_library(test_support
  SOURCES ${support_sources}
  PUBLIC ${libraries} GTest::gmock HDF5::HDF5 LibArchive::LibArchive nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_include_directories(lockstep_test_support
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
  PRIVATE ${PROJECT_SOURCE_DIR}/kokkos-backends)
target_compile_definitions(lockstep_test_support PUBLIC
  LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  LOCKSTEP_PROGRAM="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lockstep"
  LOCKSTEP_MPIEXEC="${MPIEXEC_EXECUTABLE}")
if(TARGET lockstep_simd_AVX3 AND LOCKSTEP_BF16_INSTRUCTIONS)
  set_source_files_properties(support/amx_model.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_BF16_INSTRUCTIONS)
endif()

if(TARGET lockstep_arrow)
  add_executable(write-table arrow/write_table.cpp)
  target_link_libraries(write-table PRIVATE lockstep_libarrow)
  target_compile_options(write-table PRIVATE -O0)
endif()

add_subdirectory(gpu)

# The GPU program's share is the kernel suite. Its files compile as for the CPU, so ccache has them.
if(Kokkos_ENABLE_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS unit/*kernels_test.cpp)
  add_executable(unit-tests unit/main.cpp unit/pytorch_test.cpp ${sources} gpu/nccl_test.cpp)
  target_link_libraries(unit-tests PRIVATE lockstep_test_support)
  target_compile_options(unit-tests PRIVATE -O0)
  return()
endif()

# Unit tests call the libraries in one process; system tests start the program as a user does.
foreach(kind unit system)
  file(GLOB sources CONFIGURE_DEPENDS ${kind}/*.cpp)
  add_executable(${kind}-tests ${sources})
  target_link_libraries(${kind}-tests PRIVATE lockstep_test_support)
  # The tests' own code is not worth the optimiser's time.
  target_compile_options(${kind}-tests PRIVATE -O0)
  add_test(NAME ${kind} COMMAND ${kind}-tests)
  if(TARGET lockstep_arrow)
    add_dependencies(${kind}-tests lockstep_arrow write-table)
  endif()
endforeach()
file(GLOB fuzz_targets CONFIGURE_DEPENDS fuzz/*_target.cpp)
target_sources(unit-tests PRIVATE ${fuzz_targets})
set_source_files_properties(${fuzz_targets} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # they use the same names
target_link_libraries(system-tests PRIVATE GTest::gtest_main)
add_library(driver-stand-in SHARED driver/libcuda.cpp)
set_target_properties(driver-stand-in PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
target_compile_definitions(system-tests PRIVATE LOCKSTEP_DRIVER_STAND_IN="${CMAKE_CURRENT_BINARY_DIR}/driver")
add_dependencies(system-tests lockstep driver-stand-in faulty-lockstep)

# The program's own objects, with kernels that make mistakes.
set(make_kernels _ZN8lockstep3ops12make_kernelsENS0_14InstructionSetE)
add_executable(faulty-lockstep faults/faulty_kernels.cpp $<TARGET_OBJECTS:lockstep>)
target_link_libraries(faulty-lockstep PRIVATE ${libraries})
target_include_directories(faulty-lockstep PRIVATE ${PROJECT_SOURCE_DIR}/kokkos-backends)
target_compile_definitions(faulty-lockstep PRIVATE LOCKSTEP_GENERIC_VECTORS LOCKSTEP_MAKE_KERNELS="${make_kernels}")
target_link_options(faulty-lockstep PRIVATE LINKER:--wrap=${make_kernels})
target_compile_definitions(system-tests PRIVATE LOCKSTEP_FAULTY_PROGRAM="$<TARGET_FILE:faulty-lockstep>")

# The Python tools and the installed tree, used from outside.
set(LOCKSTEP_PYTHON "" CACHE FILEPATH "A Python with h5py and matplotlib, for the tests of the tools")
if(LOCKSTEP_PYTHON)
  foreach(kind postprocessing installation)
    add_test(NAME ${kind} COMMAND ${LOCKSTEP_PYTHON} -B -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/${kind})
    set_tests_properties(${kind} PROPERTIES ENVIRONMENT LOCKSTEP_BUILD=${PROJECT_BINARY_DIR})
  endforeach()
endif()

# The collectives' protocol once more, alone and under ThreadSanitizer.
get_target_property(sources lockstep_protocol SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/comm/protocol/)
add_executable(race-tests EXCLUDE_FROM_ALL unit/protocol_test.cpp ${sources})
target_link_libraries(race-tests PRIVATE lockstep_ops GTest::gtest_main)
target_compile_options(race-tests PRIVATE -fsanitize=thread -O1 -g1)
set_target_properties(race-tests PROPERTIES UNITY_BUILD OFF)
target_link_options(race-tests PRIVATE -fsanitize=thread)

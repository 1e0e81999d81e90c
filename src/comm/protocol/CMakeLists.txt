# Free of MPI and Kokkos, so that threads can stand in for ranks.
lockstep_library(protocol
  SOURCES ../mesh.cpp all_gather.cpp allreduce.cpp arithmetic.cpp engine.cpp reduce_scatter.cpp
  PUBLIC lockstep_ops)
# g++ takes the files that are compiled together for headers, where a field of a private type would be a mistake.
target_compile_options(lockstep_protocol PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Where a distribution has both, take MPICH and the HDF5 that was built on it, unless a site's module or the
# user chose an MPI.
find_program(LOCKSTEP_MPICXX mpicxx)
if(NOT DEFINED MPI_CXX_COMPILER AND EXISTS /usr/bin/mpicxx.mpich
   AND (NOT LOCKSTEP_MPICXX OR LOCKSTEP_MPICXX STREQUAL /usr/bin/mpicxx))
  set(MPI_EXECUTABLE_SUFFIX .mpich)
  find_program(HDF5_C_COMPILER_EXECUTABLE h5pcc.mpich)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

set(HDF5_PREFER_PARALLEL ON)
find_package(HDF5 REQUIRED COMPONENTS C)
if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "The HDF5 in ${HDF5_INCLUDE_DIRS} was built without MPI. Load a parallel HDF5 module, "
                      "or set HDF5_ROOT to one.")
endif()

find_package(Threads REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS program_options)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

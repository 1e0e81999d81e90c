# Where a distribution has several, take MPICH and the HDF5 that was built on it, unless a site's module or the
# user chose an MPI.
find_program(LOCKSTEP_MPICXX mpicxx)
find_program(LOCKSTEP_H5PCC_MPICH h5pcc.mpich)
mark_as_advanced(LOCKSTEP_MPICXX LOCKSTEP_H5PCC_MPICH)
if(NOT DEFINED MPI_CXX_COMPILER AND LOCKSTEP_H5PCC_MPICH
   AND (NOT LOCKSTEP_MPICXX OR LOCKSTEP_MPICXX MATCHES "^(/usr)?/bin/mpicxx$"))
  set(MPI_EXECUTABLE_SUFFIX .mpich)
  if(NOT DEFINED HDF5_ROOT AND NOT DEFINED ENV{HDF5_ROOT})
    set(HDF5_C_COMPILER_EXECUTABLE ${LOCKSTEP_H5PCC_MPICH} CACHE FILEPATH "HDF5's compiler wrapper")
  endif()
endif()

set(MPI_CXX_SKIP_MPICXX ON)
set(HDF5_PREFER_PARALLEL ON)

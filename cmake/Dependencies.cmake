include(cmake/ChooseMpi.cmake)
find_package(MPI REQUIRED COMPONENTS CXX)

find_package(HDF5 REQUIRED COMPONENTS C)
if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "The HDF5 in ${HDF5_INCLUDE_DIRS} was built without MPI. Load a parallel HDF5 module, "
                      "or set HDF5_ROOT to one.")
endif()

find_package(Threads REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS program_options)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ICU 60 REQUIRED COMPONENTS uc)
find_package(ZLIB REQUIRED)

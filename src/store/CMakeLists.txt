lockstep_library(store
  SOURCES checkpoint_format.cpp checkpoint_reader.cpp checkpoint_writer.cpp checkpoints.cpp checksum.cpp
          directory_lock.cpp disk_space.cpp element_file.cpp hdf5.cpp metrics.cpp run_directory.cpp
          run_files.cpp
  PUBLIC lockstep_comm Threads::Threads
  PRIVATE HDF5::HDF5)
set_source_files_properties(checksum.cpp PROPERTIES COMPILE_OPTIONS -O3)

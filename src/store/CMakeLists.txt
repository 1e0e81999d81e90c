lockstep_library(store
  SOURCES bands.cpp base.cpp checkpoint_format.cpp checkpoint_reader.cpp checkpoint_writer.cpp checkpoints.cpp checksum.cpp element_file.cpp event_file.cpp hdf5.cpp history.cpp
          read_at.cpp run_directory.cpp run_files.cpp safetensors.cpp stored_matrix.cpp suspects.cpp
  PUBLIC lockstep_comm Threads::Threads
  PRIVATE lockstep_protozero lockstep_text HDF5::HDF5 nlohmann_json::nlohmann_json)
set_source_files_properties(checksum.cpp stored_matrix.cpp PROPERTIES COMPILE_OPTIONS -O3)

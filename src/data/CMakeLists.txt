lockstep_library(data
  SOURCES corpus.cpp dataset.cpp dataset_writer.cpp describe.cpp index_file.cpp manifest.cpp
          mapped_file.cpp prepare.cpp record.cpp
  PUBLIC lockstep_core lockstep_text
  PRIVATE nlohmann_json::nlohmann_json)

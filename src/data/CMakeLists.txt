lockstep_library(data
  SOURCES corpus.cpp dataset.cpp describe.cpp index_file.cpp json.cpp manifest.cpp mapped_file.cpp
  PUBLIC lockstep_core lockstep_text
  PRIVATE nlohmann_json::nlohmann_json)

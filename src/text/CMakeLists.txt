lockstep_library(text
  SOURCES json.cpp reader.cpp tokenizer.cpp
  PUBLIC lockstep_core
  PRIVATE nlohmann_json::nlohmann_json)

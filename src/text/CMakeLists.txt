lockstep_library(text
  SOURCES reader.cpp tokenizer.cpp
  PUBLIC lockstep_core)

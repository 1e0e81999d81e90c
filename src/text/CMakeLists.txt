lockstep_library(text
  SOURCES tokenizer.cpp
  PUBLIC lockstep_core)

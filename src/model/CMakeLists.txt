lockstep_library(model
  SOURCES branches.cpp gpt.cpp layers.cpp units.cpp
  PUBLIC lockstep_ops)

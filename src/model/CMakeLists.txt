lockstep_library(model
  SOURCES branches.cpp describe.cpp layers.cpp model.cpp rotary.cpp units.cpp
  PUBLIC lockstep_ops)

lockstep_library(model
  SOURCES branches.cpp convnet.cpp describe.cpp layers.cpp model.cpp rotary.cpp split.cpp units.cpp
  PUBLIC lockstep_comm lockstep_ops)

lockstep_library(optim
  SOURCES optimizer.cpp schedule.cpp
  PUBLIC lockstep_ops)

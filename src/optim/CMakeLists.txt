lockstep_library(optim
  SOURCES loss_scale.cpp optimizer.cpp schedule.cpp
  PUBLIC lockstep_ops lockstep_backend)

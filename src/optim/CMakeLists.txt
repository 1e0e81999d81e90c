lockstep_library(optim
  SOURCES loss_scale.cpp newton_schulz.cpp optimizer.cpp schedule.cpp
  PUBLIC lockstep_model lockstep_ops lockstep_backend)

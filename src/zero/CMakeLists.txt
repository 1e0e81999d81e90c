lockstep_library(zero
  SOURCES block_norms.cpp gradients.cpp layout.cpp sharding.cpp signs.cpp state.cpp weights.cpp
  PUBLIC lockstep_comm lockstep_model lockstep_optim lockstep_backend)

lockstep_library(zero
  SOURCES block_norms.cpp conveyor.cpp extent.cpp gradients.cpp layout.cpp sharding.cpp signs.cpp state.cpp
          storage.cpp weights.cpp
  PUBLIC lockstep_aio lockstep_comm lockstep_model lockstep_optim lockstep_backend)

lockstep_library(zero
  SOURCES block_norms.cpp gradients.cpp layout.cpp offload_pipeline.cpp sharding.cpp signs.cpp state.cpp
          storage.cpp weights.cpp
  PUBLIC lockstep_aio lockstep_comm lockstep_model lockstep_optim lockstep_backend)

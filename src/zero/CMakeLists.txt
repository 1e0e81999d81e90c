lockstep_library(zero
  SOURCES block_norms.cpp layout.cpp offload_pipeline.cpp one_bit_adam.cpp ordered_sum.cpp reducer.cpp sharding.cpp
          state.cpp storage.cpp weights.cpp
  PUBLIC lockstep_aio lockstep_comm lockstep_model lockstep_optim lockstep_backend)

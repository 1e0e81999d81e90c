lockstep_library(zero
  SOURCES block_norms.cpp grids.cpp integer_sum.cpp layout.cpp muon.cpp muon_plan.cpp offload_pipeline.cpp
          one_bit_adam.cpp reducer.cpp shard_groups.cpp shard_mesh.cpp sharding.cpp state.cpp storage.cpp weights.cpp
  PUBLIC lockstep_aio lockstep_comm lockstep_model lockstep_optim lockstep_backend)

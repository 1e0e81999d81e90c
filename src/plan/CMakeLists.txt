lockstep_library(plan
  SOURCES batch_sizes.cpp fit.cpp machine.cpp memory_plan.cpp node.cpp offload.cpp placement.cpp plan.cpp
          schedule.cpp shard_ranks.cpp stage.cpp training_phases.cpp
  PUBLIC lockstep_batch lockstep_data lockstep_store lockstep_zero)

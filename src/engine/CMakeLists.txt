lockstep_library(engine
  SOURCES batches.cpp engine.cpp expert_loads.cpp
  PUBLIC lockstep_plan)

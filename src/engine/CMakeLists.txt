lockstep_library(engine
  SOURCES batches.cpp engine.cpp
  PUBLIC lockstep_plan)

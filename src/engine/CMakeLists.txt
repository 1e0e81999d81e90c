lockstep_library(engine
  SOURCES batches.cpp engine.cpp runner.cpp
  PUBLIC lockstep_plan)

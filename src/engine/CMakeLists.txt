lockstep_library(engine
  SOURCES batches.cpp engine.cpp expert_loads.cpp fingerprint.cpp pass_checksums.cpp
  PUBLIC lockstep_plan)

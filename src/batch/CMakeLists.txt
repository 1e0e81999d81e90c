lockstep_library(batch
  SOURCES launcher.cpp signals.cpp slurm.cpp stop_rules.cpp
  PUBLIC lockstep_comm)

lockstep_library(batch
  SOURCES launcher.cpp launcher_process.cpp signals.cpp slurm.cpp stop_rules.cpp
  PUBLIC lockstep_comm Threads::Threads)

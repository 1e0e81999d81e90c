lockstep_library(batch
  SOURCES launcher.cpp nodes.cpp scheduler.cpp signals.cpp stop_rules.cpp
  PUBLIC lockstep_comm Threads::Threads)

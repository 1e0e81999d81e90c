lockstep_library(check
  SOURCES files.cpp gpu_messages.cpp messages.cpp placement.cpp training.cpp
  PUBLIC lockstep_train)

lockstep_library(check
  SOURCES files.cpp messages.cpp placement.cpp training.cpp
  PUBLIC lockstep_train)

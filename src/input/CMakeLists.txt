lockstep_library(input
  SOURCES entries.cpp fields.cpp help.cpp keys.cpp parameters.cpp resume.cpp text.cpp values.cpp
  PUBLIC lockstep_core)

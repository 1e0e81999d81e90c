lockstep_library(check
  SOURCES files.cpp messages.cpp placement.cpp rates.cpp training.cpp
  PUBLIC lockstep_train
  PRIVATE lockstep_forecast)

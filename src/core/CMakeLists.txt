lockstep_library(core
  SOURCES file.cpp quantity.cpp
  PUBLIC fmt::fmt)
target_include_directories(lockstep_core PUBLIC ${PROJECT_SOURCE_DIR}/src)

lockstep_library(logging
  SOURCES attempt_record.cpp megatron_log.cpp plots.cpp recorder.cpp report.cpp summary.cpp
  PUBLIC lockstep_engine
  PRIVATE nlohmann_json::nlohmann_json)

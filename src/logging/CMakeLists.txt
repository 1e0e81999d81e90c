lockstep_library(logging
  SOURCES expert_log.cpp megatron_log.cpp metrics.cpp plots.cpp recorder.cpp report.cpp summary.cpp
          tensor_fingerprints.cpp validation_table.cpp
  PUBLIC lockstep_engine
  PRIVATE nlohmann_json::nlohmann_json)

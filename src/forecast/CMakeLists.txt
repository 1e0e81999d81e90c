lockstep_library(forecast
  SOURCES auto_layout.cpp bounds.cpp dry_run.cpp forecast.cpp group.cpp measure.cpp rates.cpp report.cpp
          search.cpp step.cpp thread_efficiency.cpp timeline.cpp
  PUBLIC lockstep_plan
  PRIVATE lockstep_input lockstep_logging nlohmann_json::nlohmann_json)

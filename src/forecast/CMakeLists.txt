lockstep_library(forecast
  SOURCES bounds.cpp dry_run.cpp forecast.cpp group.cpp kernel_clock.cpp layouts.cpp measure.cpp rates.cpp report.cpp
          search.cpp step.cpp
  PUBLIC lockstep_train
  PRIVATE lockstep_input nlohmann_json::nlohmann_json)

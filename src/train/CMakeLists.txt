lockstep_library(train
  SOURCES audit.cpp evaluation.cpp format_1.cpp health.cpp image_data.cpp layout.cpp loop.cpp reference.cpp
          replay.cpp run.cpp spikes.cpp start.cpp stragglers.cpp tasks.cpp text_data.cpp validation.cpp verdict.cpp
  PUBLIC lockstep_logging
  PRIVATE nlohmann_json::nlohmann_json)

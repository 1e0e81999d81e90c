lockstep_library(train
  SOURCES evaluation.cpp format_1.cpp health.cpp image_data.cpp loop.cpp reference.cpp run.cpp spikes.cpp
          start.cpp tasks.cpp text_data.cpp validation.cpp
  PUBLIC lockstep_logging
  PRIVATE nlohmann_json::nlohmann_json)

lockstep_library(text
  SOURCES chat.cpp definition.cpp encoder.cpp json.cpp merger.cpp pieces.cpp pipeline.cpp reader.cpp
          sentencepiece.cpp spelling.cpp tokenizer.cpp tokenizer_files.cpp unicode.cpp jinja/expression.cpp
          jinja/template.cpp jinja/value.cpp
  PUBLIC lockstep_core
  PRIVATE ICU::uc nlohmann_json::nlohmann_json ZLIB::ZLIB)

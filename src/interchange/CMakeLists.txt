lockstep_library(interchange
  SOURCES advice.cpp config_reader.cpp config_writer.cpp describe.cpp destination.cpp directory.cpp export.cpp
          generation.cpp json_file.cpp origin.cpp saved_model.cpp tensor_names.cpp
  PUBLIC lockstep_infer lockstep_input lockstep_text lockstep_train nlohmann_json::nlohmann_json)

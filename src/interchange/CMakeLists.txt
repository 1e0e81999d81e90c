lockstep_library(interchange
  SOURCES adapters.cpp added_rows.cpp advice.cpp config_reader.cpp config_writer.cpp describe.cpp destination.cpp
          directory.cpp export.cpp found_tensors.cpp generation.cpp gguf/architecture.cpp gguf/export.cpp
          gguf/format.cpp gguf/scheme.cpp gguf/tensors.cpp gguf/vocabulary.cpp json_file.cpp origin.cpp peft_reader.cpp
          peft_writer.cpp average.cpp saved_model.cpp tensor_names.cpp unread_members.cpp
  PUBLIC lockstep_infer lockstep_input lockstep_text lockstep_train nlohmann_json::nlohmann_json)

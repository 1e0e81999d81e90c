lockstep_library(infer
  SOURCES batcher.cpp chat.cpp decoder.cpp logit_rules.cpp plan.cpp prompts.cpp sampler.cpp text_stream.cpp
          weights.cpp
  PUBLIC lockstep_model lockstep_text
  PRIVATE lockstep_records nlohmann_json::nlohmann_json)

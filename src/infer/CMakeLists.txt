lockstep_library(infer
  SOURCES batcher.cpp chat.cpp decoder.cpp logit_rules.cpp output_file.cpp plan.cpp prefix_cache.cpp prompt_file.cpp
          prompts.cpp reply_line.cpp sampler.cpp teams.cpp text_stream.cpp weights.cpp work_queue.cpp
  PUBLIC lockstep_batch lockstep_model lockstep_records lockstep_store lockstep_text
  PRIVATE nlohmann_json::nlohmann_json)

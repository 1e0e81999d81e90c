lockstep_library(megatron
  SOURCES ambiguity_rules.cpp draft.cpp expert_rules.cpp flag_table.cpp given.cpp hjson.cpp json_table.cpp layout_rules.cpp
          model_rules.cpp optimizer_rules.cpp options.cpp run_rules.cpp tokenizer_rules.cpp training_rules.cpp
          translation.cpp
  PUBLIC lockstep_input lockstep_train)

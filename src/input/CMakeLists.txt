lockstep_library(input
  SOURCES automatic.cpp entries.cpp fields.cpp help.cpp inheritance.cpp keys.cpp parameters.cpp resume.cpp settle.cpp
          text.cpp values.cpp
          convnet_keys.cpp
          data_keys.cpp
          delta_keys.cpp
          expert_keys.cpp
          layout_keys.cpp
          lora_keys.cpp
          model_keys.cpp
          optimizer_keys.cpp
          phase_keys.cpp
          position_keys.cpp
          run_keys.cpp
          train_keys.cpp
  PUBLIC lockstep_families lockstep_text lockstep_train)

lockstep_library(train
  SOURCES attempt.cpp attempt_record.cpp batch_sizes.cpp batches.cpp choose_topology.cpp diagnosis.cpp evaluation.cpp
          fit.cpp format_1.cpp health.cpp image_data.cpp machine.cpp megatron_log.cpp memory_plan.cpp node.cpp
          observers.cpp offload.cpp placement.cpp plan.cpp plots.cpp report.cpp run.cpp runner.cpp saved_state.cpp
          schedule.cpp stage.cpp start.cpp stepper.cpp summary.cpp
          text_data.cpp
  PUBLIC lockstep_batch lockstep_data lockstep_store lockstep_zero
  PRIVATE nlohmann_json::nlohmann_json)

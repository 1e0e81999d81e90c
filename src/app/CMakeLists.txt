add_executable(lockstep check.cpp eval.cpp export.cpp inspect.cpp main.cpp options.cpp prepare.cpp pretrain_gpt.cpp progress_bar.cpp train.cpp)
target_link_libraries(lockstep PRIVATE lockstep_check lockstep_input lockstep_interchange lockstep_megatron lockstep_train Boost::program_options)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
install(TARGETS lockstep)

add_executable(comm-benchmark main.cpp)
target_link_libraries(comm-benchmark PRIVATE lockstep_train)

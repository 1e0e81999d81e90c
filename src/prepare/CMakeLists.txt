lockstep_library(prepare
  SOURCES chunk.cpp chunk_exchange.cpp chunk_reader.cpp findings.cpp groups.cpp inputs.cpp output.cpp
          pairs.cpp prepare.cpp preview.cpp
  PUBLIC lockstep_comm lockstep_data lockstep_records
  PRIVATE nlohmann_json::nlohmann_json)
# Without it, each rank has one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(lockstep_prepare PRIVATE OpenMP::OpenMP_CXX)
endif()

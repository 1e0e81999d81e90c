lockstep_library(data
  SOURCES blend.cpp mapped_file.cpp passages.cpp position.cpp samples.cpp task.cpp images/image_files.cpp
          images/images.cpp tokens/checksums.cpp tokens/corpus.cpp tokens/dataset.cpp
          tokens/dataset_writer.cpp tokens/describe.cpp tokens/draft.cpp tokens/identify.cpp
          tokens/index_file.cpp tokens/manifest.cpp tokens/megatron_order.cpp tokens/order.cpp
          tokens/packing.cpp tokens/parallel_writer.cpp tokens/rest_of_epoch.cpp
  PUBLIC lockstep_comm lockstep_core lockstep_records lockstep_text
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
# Without it, each rank has one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(lockstep_data PRIVATE OpenMP::OpenMP_CXX)
endif()

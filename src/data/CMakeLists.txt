lockstep_library(data
  SOURCES blend.cpp checksums.cpp corpus.cpp corpus_tokenizer.cpp dataset.cpp dataset_writer.cpp describe.cpp
          draft.cpp identify.cpp index_file.cpp manifest.cpp mapped_file.cpp megatron_order.cpp order.cpp
          packing.cpp parallel_writer.cpp position.cpp samples.cpp
          cifar_batch.cpp idx_file.cpp image_files.cpp image_samples.cpp images.cpp
  PUBLIC lockstep_comm lockstep_core lockstep_records lockstep_text
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
# Without it, each rank has one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(lockstep_data PRIVATE OpenMP::OpenMP_CXX)
endif()

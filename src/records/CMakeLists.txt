lockstep_library(records
  SOURCES arrow_module.cpp columns.cpp csv.cpp csv_layout.cpp json_layout.cpp json_syntax.cpp json_values.cpp
          lines.cpp listing.cpp messages.cpp names.cpp pairs.cpp questions.cpp record.cpp source.cpp window.cpp
  PUBLIC lockstep_core lockstep_text
  PRIVATE ${CMAKE_DL_LIBS})

# arrow_module.cpp looks for the module here, from the program's directory. The GPU program uses the CPU one's.
set(module_folder ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/../lib/lockstep)
if(TARGET lockstep_libarrow)
  add_library(lockstep_arrow MODULE arrow/json_writer.cpp arrow/module.cpp arrow/table_feed.cpp)
  target_include_directories(lockstep_arrow PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(lockstep_arrow PRIVATE lockstep_libarrow)
  set_target_properties(lockstep_arrow PROPERTIES
    PREFIX "" OUTPUT_NAME arrow LIBRARY_OUTPUT_DIRECTORY ${module_folder} CXX_VISIBILITY_PRESET hidden)
elseif(NOT Kokkos_ENABLE_CUDA)
  file(REMOVE ${module_folder}/arrow.so) # of an earlier configuration
endif()

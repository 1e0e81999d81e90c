add_executable(lockstep
  auto_layout.cpp
  branch.cpp check.cpp eval.cpp eval_images.cpp eval_passages.cpp eval_rows.cpp eval_text.cpp export.cpp
  generate.cpp generate_chat.cpp generate_file.cpp generate_identity.cpp generate_options.cpp generate_replica.cpp
  inspect.cpp main.cpp options.cpp plan.cpp prepare.cpp pretrain_gpt.cpp replay.cpp target.cpp train.cpp
  version.cpp)
target_link_libraries(lockstep PRIVATE
  lockstep_check lockstep_forecast lockstep_infer lockstep_input lockstep_interchange lockstep_megatron
  lockstep_prepare lockstep_train Boost::program_options nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# What --version says of the build.
set(libraries "HDF5 ${HDF5_VERSION}, Boost ${Boost_VERSION}, fmt ${fmt_VERSION}, ICU ${ICU_VERSION}")
string(APPEND libraries ", nlohmann-json ${nlohmann_json_VERSION}, zlib ${ZLIB_VERSION_STRING}")
string(APPEND libraries ", libarchive ${LibArchive_VERSION}")
if(TARGET lockstep_arrow)
  add_dependencies(lockstep lockstep_arrow)
  string(APPEND libraries ", Arrow ${Arrow_VERSION}")
endif()
get_directory_property(highway DIRECTORY ${PROJECT_SOURCE_DIR}/kokkos-backends DEFINITION hwy_VERSION)
if(highway)
  string(APPEND libraries ", Highway ${highway}")
endif()
set_property(SOURCE version.cpp PROPERTY COMPILE_DEFINITIONS
  "LOCKSTEP_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, for ${CMAKE_SYSTEM_PROCESSOR}\""
  "LOCKSTEP_LIBRARIES=\"${libraries}\"")

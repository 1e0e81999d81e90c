lockstep_library(model
  SOURCES family.cpp freezing.cpp tensor_parts.cpp transformer.cpp layers/adapter.cpp layers/attention.cpp
          layers/basic.cpp layers/branch.cpp layers/dropout_site.cpp layers/head.cpp layers/head_norm.cpp layers/mlp.cpp
          layers/delta_net.cpp layers/experts.cpp layers/grouped_linear.cpp layers/router.cpp layers/token_exchange.cpp
          layers/linear_shard.cpp layers/residual_stream.cpp layers/rotary.cpp layers/tensor_parallel.cpp
          layers/units.cpp objectives/classification.cpp objectives/dpo.cpp objectives/next_token.cpp
  PUBLIC lockstep_comm lockstep_ops)

set(LOCKSTEP_FAMILIES "" CACHE PATH "A directory whose .cpp files each define one more model family")
file(GLOB sources CONFIGURE_DEPENDS families/*.cpp)
if(LOCKSTEP_FAMILIES)
  file(GLOB more CONFIGURE_DEPENDS ${LOCKSTEP_FAMILIES}/*.cpp)
  if(NOT more)
    message(FATAL_ERROR "LOCKSTEP_FAMILIES is ${LOCKSTEP_FAMILIES}, which has no .cpp file.")
  endif()
  list(APPEND sources ${more})
endif()
foreach(source ${sources})
  cmake_path(GET source STEM LAST_ONLY name)
  if(name IN_LIST names OR NOT name MATCHES "^[a-z][a-z0-9_]*$")
    message(FATAL_ERROR "${source} needs a name that no other family has, of small letters, digits and _.")
  endif()
  list(APPEND names ${name})
endforeach()
list(JOIN names "," names)
lockstep_library(families SOURCES registry.cpp ${sources} PUBLIC lockstep_model)
set_source_files_properties(registry.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_FAMILY_NAMES=${names})
# Their authors do not know each other's names.
set_source_files_properties(${more} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

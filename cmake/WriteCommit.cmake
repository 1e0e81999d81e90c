# cmake -DHEADER=FILE -P WriteCommit.cmake: writes the sources' commit to FILE, unless it is there already.
cmake_minimum_required(VERSION 3.21)
get_filename_component(sources ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)

# `git archive` puts the commit here, as .gitattributes asks.
set(commit "$Format:%H$")
set(changes "")

# Sources that were unpacked inside some other repository must not take its commit.
if(EXISTS ${sources}/.git)
  set(git git --no-optional-locks -C ${sources})
  execute_process(COMMAND ${git} rev-parse HEAD OUTPUT_VARIABLE commit ERROR_QUIET)
  execute_process(COMMAND ${git} status --porcelain --untracked-files=no OUTPUT_VARIABLE changes ERROR_QUIET)
endif()

string(SUBSTRING "${commit}" 0 12 commit)
if(NOT commit MATCHES "^[0-9a-f]+$")
  set(commit unknown)
elseif(NOT changes STREQUAL "")
  string(APPEND commit -modified)
endif()
file(CONFIGURE OUTPUT ${HEADER} CONTENT "#pragma once\n\nconstexpr const char* kCommit = \"@commit@\";\n" @ONLY)

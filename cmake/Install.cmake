# All that is installed, and the packages made of it. No installed file holds the prefix, so the tree can move.
include(GNUInstallDirs)

install(TARGETS lockstep)
if(Kokkos_ENABLE_CUDA)
  return() # the rest comes with the CPU program
endif()

set(packaging ${PROJECT_SOURCE_DIR}/tools/packaging)
set(staged ${PROJECT_BINARY_DIR}/staged)
set(share ${CMAKE_INSTALL_DATADIR}/lockstep)
file(RELATIVE_PATH bin_to_share ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/lockstep)

# The program looks for its module from its own directory. pyarrow's libraries are on no system, so they come along.
if(TARGET lockstep_arrow)
  cmake_path(SET modules NORMALIZE ${CMAKE_INSTALL_BINDIR}/../lib/lockstep)
  install(TARGETS lockstep_arrow DESTINATION ${modules})
  if(pyarrow_libraries)
    set_target_properties(lockstep_arrow PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH OFF)
    install(FILES ${pyarrow_libraries} DESTINATION ${modules})
    file(GLOB notices ${LOCKSTEP_PYARROW}/*.txt ${LOCKSTEP_PYARROW}/../pyarrow-*.dist-info/licenses/*.txt)
    install(FILES ${notices} DESTINATION ${CMAKE_INSTALL_DOCDIR}/arrow)
  endif()
endif()

install(DIRECTORY inputs DESTINATION ${share})
install(FILES README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

# Python follows the link in bin/, and finds the tools' package beside the script.
install(DIRECTORY tools/postprocessing DESTINATION ${share}/tools PATTERN __pycache__ EXCLUDE)
file(MAKE_DIRECTORY ${staged}/bin)
foreach(tool lockstep-compare lockstep-report lockstep-scaling)
  install(PROGRAMS tools/${tool} DESTINATION ${share}/tools)
  file(CREATE_LINK ${bin_to_share}/tools/${tool} ${staged}/bin/${tool} SYMBOLIC)
endforeach()
install(DIRECTORY ${staged}/bin/ DESTINATION ${CMAKE_INSTALL_BINDIR})

# The job scripts, with the installed program in place of the checkout's.
install(DIRECTORY jobs/lib DESTINATION ${share}/jobs)
file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} jobs/*.sh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
foreach(script ${scripts})
  file(READ ${script} text)
  string(REPLACE [[lockstep="build/bin/lockstep"]] [[lockstep=$(command -v lockstep)]] text "${text}")
  string(REPLACE [[jobs="jobs"]]
    "jobs=$(dirname \"\${lockstep:?is not in PATH, so load its module}\")/${bin_to_share}/jobs" text "${text}")
  string(REPLACE build/bin/lockstep lockstep text "${text}")
  file(WRITE ${staged}/${script} "${text}")
  install(PROGRAMS ${staged}/${script} DESTINATION ${share}/jobs)
endforeach()

set(module_folder ${CMAKE_INSTALL_DATAROOTDIR}/modulefiles/lockstep)
file(RELATIVE_PATH module_to_prefix
  ${CMAKE_INSTALL_FULL_DATAROOTDIR}/modulefiles/lockstep/${PROJECT_VERSION} ${CMAKE_INSTALL_PREFIX})
configure_file(${packaging}/module.tcl.in ${staged}/module @ONLY)
install(FILES ${staged}/module DESTINATION ${module_folder} RENAME ${PROJECT_VERSION})

if(NOT CMAKE_CROSSCOMPILING)
  set(manuals ${staged}/manuals)
  add_custom_command(OUTPUT ${manuals}/written
    COMMAND ${packaging}/write-manuals $<TARGET_FILE:lockstep> ${manuals}
    COMMAND ${CMAKE_COMMAND} -E touch ${manuals}/written
    DEPENDS lockstep tools/postprocessing/command_line.py ${packaging}/write-manuals ${packaging}/help.awk
            ${packaging}/man.awk ${packaging}/overview.man ${packaging}/completion.awk ${packaging}/completion.bash
    COMMENT "Writing man pages and completion"
    VERBATIM)
  add_custom_target(manuals ALL DEPENDS ${manuals}/written)
  install(DIRECTORY ${manuals}/man1 DESTINATION ${CMAKE_INSTALL_MANDIR} OPTIONAL)
  install(DIRECTORY ${manuals}/completions DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/bash-completion OPTIONAL)
endif()

set(CPACK_GENERATOR TGZ)
if(EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "Lockstep" CACHE STRING "Whom a package's users should ask")
set(CPACK_PACKAGE_DESCRIPTION
  "One MPI program with Kokkos kernels, ZeRO and HDF5 checkpoints,\nand the same results on any number of ranks.")
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR "") # `git archive` makes that one, and stamps it with the commit
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The libraries' packages do not bring the launcher.
if(MPI_CXX_LIBRARIES MATCHES mpich)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS mpich)
elseif(MPI_CXX_LIBRARIES MATCHES openmpi)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
endif()
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "python3 (>= 3.10), python3-h5py, python3-matplotlib")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS bash-completion)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${packaging}/prerm)
include(CPack)

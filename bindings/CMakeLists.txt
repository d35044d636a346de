include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(NOT SKBUILD)
  install(TARGETS twinmem EXPORT twinmem COMPONENT cpp)
  install(EXPORT twinmem NAMESPACE twinmem:: FILE twinmemTargets.cmake
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/twinmem COMPONENT cpp)
  write_basic_package_version_file(twinmemConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES cmake/twinmemConfig.cmake cmake/LibTorch.cmake
                ${CMAKE_CURRENT_BINARY_DIR}/twinmemConfigVersion.cmake
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/twinmem COMPONENT cpp)
  list(TRANSFORM TWINMEM_FOLDERS PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE folders)
  install(DIRECTORY ${folders} c DESTINATION include/twinmem COMPONENT cpp FILES_MATCHING
          PATTERN "*.h" PATTERN detail EXCLUDE PATTERN policies EXCLUDE PATTERN twinmem.h EXCLUDE)
  install(FILES ${PROJECT_SOURCE_DIR}/runtime/twinmem.h DESTINATION include/twinmem COMPONENT cpp)
  set_target_properties(twinmem PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

if(TWINMEM_PYTHON)
  add_subdirectory(python)
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(cmake/Precompile.cmake)

twinmem_precompile(twinmem_plain ${TWINMEM_PLAIN_HEADERS})
twinmem_precompile(twinmem_torch ${TWINMEM_TORCH_HEADERS})

# The component "cpp" is the library, its headers and its CMake package. A wheel is "python" alone.
install(TARGETS twinmem EXPORT twinmem COMPONENT cpp)
install(EXPORT twinmem NAMESPACE twinmem:: FILE twinmemTargets.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/twinmem COMPONENT cpp)
write_basic_package_version_file(twinmemConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/twinmemConfig.cmake.in twinmemConfig.cmake @ONLY)
install(FILES cmake/LibTorch.cmake ${CMAKE_CURRENT_BINARY_DIR}/twinmemConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/twinmemConfigVersion.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/twinmem COMPONENT cpp)
list(TRANSFORM TWINMEM_FOLDERS PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE folders)
install(DIRECTORY ${folders} c DESTINATION include/twinmem COMPONENT cpp FILES_MATCHING
        PATTERN "*.h" PATTERN detail EXCLUDE PATTERN policies EXCLUDE
        REGEX "/runtime/twinmem\\.h$" EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/runtime/twinmem.h DESTINATION include/twinmem COMPONENT cpp)
set_target_properties(twinmem PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(TWINMEM_PYTHON)
  add_subdirectory(python)
endif()

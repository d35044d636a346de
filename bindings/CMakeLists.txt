include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(cmake/Precompile.cmake)

twinmem_precompile(twinmem_plain ${TWINMEM_PLAIN_HEADERS})
twinmem_precompile(twinmem_torch ${TWINMEM_TORCH_HEADERS})

if(CUDAToolkit_FOUND AND EXISTS ${TORCH_ROOT}/version.py)
  file(STRINGS ${TORCH_ROOT}/version.py torch_cuda REGEX "^cuda")
  string(REGEX MATCH "[0-9]+" torch_cuda "${torch_cuda}")
  if(NOT torch_cuda EQUAL CUDAToolkit_VERSION_MAJOR)
    message(FATAL_ERROR "PyTorch is built for CUDA ${torch_cuda}, but the CUDA Toolkit is "
                        "${CUDAToolkit_VERSION}. Set CUDAToolkit_ROOT to a toolkit ${torch_cuda}.x, "
                        "or TWINMEM_CUDA=OFF for the emulated device alone.")
  endif()
endif()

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
# CMake leaves LibTorch out of the link path if it is inside the project, as in .venv.
set_target_properties(twinmem PROPERTIES INSTALL_RPATH ${TORCH_ROOT}/lib INSTALL_RPATH_USE_LINK_PATH ON)

if(TWINMEM_PYTHON)
  add_subdirectory(python)
endif()

# pybind11 is the copy in PyTorch's include folder: tensors and errors cross between the two modules.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE twinmem twinmem_common ${TORCH_ROOT}/lib/libtorch_python.so)
target_link_options(_core PRIVATE LINKER:--as-needed)
# The module only forwards calls, and compiles in half the time this way.
target_compile_options(_core PRIVATE -Os)
set_target_properties(_core PROPERTIES UNITY_BUILD ${TWINMEM_UNITY} UNITY_BUILD_BATCH_SIZE 5)
twinmem_precompile(_core <pybind11/pybind11.h> <pybind11/stl.h> <torch/csrc/utils/pybind.h>)

# The package carries libtwinmem and Abseil in lib/. An RPATH, unlike a RUNPATH, also serves the
# libraries that Abseil's own libraries need. PyTorch's are already loaded by the time of the import.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
target_link_options(twinmem PRIVATE LINKER:--disable-new-dtags)

# What _torch_check.py compares: PyTorch's version, and CUDA's if the CUDA device is built.
if(CUDAToolkit_FOUND)
  set(cuda_version ${CUDAToolkit_VERSION_MAJOR})
endif()
file(CONFIGURE OUTPUT _built_for.txt CONTENT "${TWINMEM_TORCH_VERSION} ${cuda_version}\n")

install(TARGETS _core DESTINATION twinmem COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_built_for.txt DESTINATION twinmem COMPONENT python)
install(DIRECTORY twinmem DESTINATION . COMPONENT python FILES_MATCHING PATTERN "*.py*"
        PATTERN py.typed PATTERN __pycache__ EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/placement/plugin.h DESTINATION twinmem/include/twinmem/placement
        COMPONENT python)
install(TARGETS twinmem LIBRARY DESTINATION twinmem/lib COMPONENT python)
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:twinmem> $<TARGET_FILE:_core>
       RESOLVED_DEPENDENCIES_VAR libraries PRE_INCLUDE_REGEXES "^libabsl" PRE_EXCLUDE_REGEXES ".*")
  foreach(library ${libraries})
    get_filename_component(name ${library} NAME)
    file(REAL_PATH ${library} real)
    file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/twinmem/lib RENAME ${name})
  endforeach()
  # The package must not look in the folders of the machine that built it.
  file(RPATH_SET FILE $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/twinmem/lib/libtwinmem.so NEW_RPATH $ORIGIN)
]] COMPONENT python)

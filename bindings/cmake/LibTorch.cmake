# Defines twinmem::libtorch, and twinmem::c10_cuda if LibTorch has CUDA. PyTorch's own CMake package
# is not used, since its CUDA build cannot be configured without the toolkit.
#
# TORCH_ROOT is the folder with LibTorch's include/ and lib/. By default it is Python's torch package.
if(NOT TORCH_ROOT)
  if(NOT Python_EXECUTABLE)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cpu.so)
  message(FATAL_ERROR "twinmem needs PyTorch 2.11 or later. Install it for ${Python_EXECUTABLE}, "
                      "or set TORCH_ROOT to a LibTorch folder.")
endif()

# The major and minor version, which together decide the C++ interface.
file(STRINGS ${TORCH_ROOT}/share/cmake/Torch/TorchConfigVersion.cmake TWINMEM_TORCH_VERSION
     REGEX "^set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+" TWINMEM_TORCH_VERSION "${TWINMEM_TORCH_VERSION}")
if(TWINMEM_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "twinmem needs PyTorch 2.11 or later, but ${TORCH_ROOT} has "
                      "${TWINMEM_TORCH_VERSION}.")
endif()

if(NOT TARGET twinmem::libtorch)
  add_library(twinmem::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(twinmem::libtorch INTERFACE ${TORCH_ROOT}/include
                             ${TORCH_ROOT}/include/torch/csrc/api/include)
  target_link_libraries(twinmem::libtorch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so
                        ${TORCH_ROOT}/lib/libc10.so)
  if(EXISTS ${TORCH_ROOT}/lib/libc10_cuda.so)
    add_library(twinmem::c10_cuda INTERFACE IMPORTED GLOBAL)
    # Nothing refers to libtorch_cuda by name, but CUDA tensors need the kernels that it registers.
    target_link_libraries(
      twinmem::c10_cuda INTERFACE ${TORCH_ROOT}/lib/libc10_cuda.so
      "-Wl,--push-state,--no-as-needed,${TORCH_ROOT}/lib/libtorch_cuda.so,--pop-state")
  endif()
endif()

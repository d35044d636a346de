cmake_minimum_required(VERSION 3.24)
project(twinmem VERSION 0.1.0 LANGUAGES C CXX)

option(TWINMEM_CUDA "Build the CUDA device if the toolkit is found and LibTorch has CUDA" ON)
option(TWINMEM_PYTHON "Build the Python module" OFF)
option(TWINMEM_TESTS "Build the C++ tests, example and benchmarks" OFF)
option(TWINMEM_UNITY "Compile several sources at once, which is faster from scratch" OFF)
option(TWINMEM_WERROR "Treat warnings as errors" OFF)
set(TWINMEM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# GCC warns of uninitialised bytes inside absl::InlinedVector, which copies its buffer whole.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>"
                    $<$<BOOL:${TWINMEM_WERROR}>:-Werror>)
if(TWINMEM_SANITIZE)
  add_compile_options(-fsanitize=${TWINMEM_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TWINMEM_SANITIZE})
endif()
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

if(TWINMEM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(bindings/cmake/LibTorch.cmake)
find_package(absl REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP)
if(TWINMEM_CUDA AND TARGET twinmem::c10_cuda)
  find_package(CUDAToolkit)
  if(CUDAToolkit_FOUND)
    include(bindings/cmake/CheckToolkit.cmake)
  endif()
endif()

# Headers sit beside their sources. These links give them their installed names, <twinmem/...>.
set(TWINMEM_FOLDERS stateful_tensor tracer placement runtime)
set(TWINMEM_INCLUDE ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${TWINMEM_INCLUDE}/twinmem)
foreach(path ${TWINMEM_FOLDERS} runtime/twinmem.h bindings/c)
  get_filename_component(name ${path} NAME)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${TWINMEM_INCLUDE}/twinmem/${name} SYMBOLIC)
endforeach()

add_library(twinmem_common INTERFACE)
target_include_directories(twinmem_common INTERFACE ${TWINMEM_INCLUDE})
target_link_libraries(
  twinmem_common INTERFACE absl::btree absl::cleanup absl::flat_hash_map absl::inlined_vector
  absl::node_hash_map absl::str_format absl::strings absl::synchronization
  nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# The part that sees no PyTorch header: all of placement, and what that needs.
file(GLOB_RECURSE plain_sources CONFIGURE_DEPENDS placement/*.cpp tracer/trace*.cpp)
foreach(source stateful_tensor/size stateful_tensor/tensor_state stateful_tensor/detail/base/log
        tracer/detail/compute_list tracer/detail/files tracer/detail/foresight
        tracer/detail/judging tracer/detail/known_trace tracer/detail/size_classes
        tracer/memory_stats)
  list(APPEND plain_sources ${PROJECT_SOURCE_DIR}/${source}.cpp)
endforeach()
add_library(twinmem_plain OBJECT ${plain_sources})
target_link_libraries(twinmem_plain PUBLIC twinmem_common)
target_include_directories(
  twinmem_plain SYSTEM
  PRIVATE $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(
  twinmem_plain PRIVATE FMT_HEADER_ONLY
  $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_COMPILE_DEFINITIONS>)

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS stateful_tensor/*.cpp tracer/*.cpp runtime/*.cpp
     bindings/c/*.cpp)
list(REMOVE_ITEM torch_sources ${plain_sources})
if(CUDAToolkit_FOUND)
  list(FILTER torch_sources EXCLUDE REGEX "/no_cuda[^/]*$")
else()
  message(STATUS "twinmem: building with the emulated device alone")
  list(FILTER torch_sources EXCLUDE REGEX "/cuda_[^/]*$")
endif()
add_library(twinmem_torch OBJECT ${torch_sources})
target_link_libraries(twinmem_torch PUBLIC twinmem_common twinmem::libtorch)
if(CUDAToolkit_FOUND)
  target_link_libraries(twinmem_torch PUBLIC twinmem::c10_cuda CUDA::cudart)
endif()
include(runtime/detail/optim/kernels/kernels.cmake)
# at::parallel_for is a template, and runs on one thread without this.
if(OpenMP_CXX_FOUND AND NOT TWINMEM_SANITIZE MATCHES thread)
  target_compile_options(twinmem_torch PRIVATE ${OpenMP_CXX_FLAGS})
  find_library(TWINMEM_OPENMP NAMES libgomp.so.1 PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH)
  target_link_libraries(twinmem_torch
                        PUBLIC $<IF:$<BOOL:${TWINMEM_OPENMP}>,${TWINMEM_OPENMP},OpenMP::OpenMP_CXX>)
endif()

add_library(twinmem SHARED)
add_library(twinmem::twinmem ALIAS twinmem)
target_link_libraries(twinmem PRIVATE twinmem_plain twinmem_torch PUBLIC twinmem::libtorch)
target_include_directories(twinmem INTERFACE $<BUILD_INTERFACE:${TWINMEM_INCLUDE}>
                                             $<INSTALL_INTERFACE:include>)
target_compile_features(twinmem PUBLIC cxx_std_20)
target_link_options(twinmem PRIVATE LINKER:--as-needed)

set_target_properties(twinmem_torch PROPERTIES UNITY_BUILD ${TWINMEM_UNITY}
                                               UNITY_BUILD_BATCH_SIZE 12)
# The C interface opens twinmem's namespace to all that follows it.
set_source_files_properties(bindings/c/manager.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(bindings)
if(TWINMEM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

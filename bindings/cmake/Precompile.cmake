# Parsing PyTorch's headers is most of the work of a clean build, and this does it once a target.
# Without it, ccache serves builds that are repeated.
option(TWINMEM_PRECOMPILE "Precompile the headers of the standard library, Abseil and PyTorch" OFF)

set(TWINMEM_PLAIN_HEADERS
    <algorithm> <filesystem> <functional> <map> <memory> <optional> <random> <span> <string> <vector>
    <absl/container/btree_set.h> <absl/container/flat_hash_map.h> <absl/strings/str_cat.h>)
set(TWINMEM_TORCH_HEADERS ${TWINMEM_PLAIN_HEADERS} <ATen/core/Tensor.h>)
# Clang loads only what a source uses. GCC and clang-tidy load all, so a larger header slows them.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND TWINMEM_SANITIZE)
  list(APPEND TWINMEM_PLAIN_HEADERS <nlohmann/json.hpp>)
  list(APPEND TWINMEM_TORCH_HEADERS <nlohmann/json.hpp> <ATen/core/dispatch/Dispatcher.h>
       <ATen/ops/empty.h> <torch/csrc/autograd/engine.h> <torch/library.h>)
endif()

# twinmem_precompile(target headers...)
function(twinmem_precompile target)
  if(NOT TWINMEM_PRECOMPILE)
    return()
  endif()
  list(TRANSFORM ARGN REPLACE "<(.*)>" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
  target_precompile_headers(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "")
  # A source with flags of its own cannot use what was compiled without them.
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    foreach(property COMPILE_OPTIONS COMPILE_FLAGS COMPILE_DEFINITIONS)
      get_source_file_property(own ${source} TARGET_DIRECTORY ${target} ${property})
      if(own)
        set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                    PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
endfunction()

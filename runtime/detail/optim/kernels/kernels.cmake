# The optimizer's kernels give the same bits on every processor only without fused multiply-adds.
set(flags -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(NOT TWINMEM_SANITIZE)
  list(APPEND flags -O3)
endif()
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/cpu_kernels.cpp PROPERTIES COMPILE_OPTIONS "${flags}"
                            SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

if(CUDAToolkit_FOUND)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Other cards compile the PTX of the oldest when the library loads.
    set(CMAKE_CUDA_ARCHITECTURES 75 80-real 90-real)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
    endif()
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  add_library(twinmem_cuda STATIC ${CMAKE_CURRENT_LIST_DIR}/cuda_launches.cu)
  set_target_properties(twinmem_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                                COMPILE_OPTIONS --fmad=false)
  target_include_directories(twinmem_cuda PRIVATE ${TWINMEM_INCLUDE})
  target_link_libraries(twinmem_torch PUBLIC twinmem_cuda)
endif()

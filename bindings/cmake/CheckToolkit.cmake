# Refuses a CUDA Toolkit of another major version than PyTorch's. The process would load two CUDA
# runtimes. torch/version.py holds `torch.version.cuda`; a LibTorch folder has no such file.
if(EXISTS ${TORCH_ROOT}/version.py)
  file(STRINGS ${TORCH_ROOT}/version.py torch_cuda REGEX "^cuda[ :=]")
  string(REGEX MATCH "([0-9]+)\\.[0-9]+" torch_cuda "${torch_cuda}")
  if(torch_cuda AND NOT CMAKE_MATCH_1 EQUAL CUDAToolkit_VERSION_MAJOR)
    message(FATAL_ERROR "PyTorch was built with CUDA ${torch_cuda}, but the CUDA Toolkit is "
                        "${CUDAToolkit_VERSION}. Point CUDAToolkit_ROOT at a toolkit "
                        "${CMAKE_MATCH_1}.x, install a PyTorch that matches, or set TWINMEM_CUDA=OFF.")
  endif()
endif()

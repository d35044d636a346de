// Takes the place of the CUDA backend in a build without the CUDA Toolkit.
#include <twinmem/stateful_tensor/detail/backend.h>
#include <twinmem/stateful_tensor/errors.h>

namespace twinmem::detail {

int cuda_device_count() {
  return 0;
}

int current_cuda_device() {
  throw DeviceError("twinmem was built without CUDA");
}

std::unique_ptr<Backend> make_cuda_backend(int /*index*/) {
  throw DeviceError("twinmem was built without CUDA");
}

}  // namespace twinmem::detail

// Preloaded into a process, this makes each copy between the host and the GPU twice. A PCIe 5 link
// then delivers at the rate of PCIe 4, for twinmem and its peers alike. half_link.py builds it.
#include <dlfcn.h>

#include <cstddef>

namespace {

/// Values of cudaMemcpyKind.
constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the name is CUDA's.
extern "C" int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind,
                               void* stream) {
  // PyTorch loads CUDA's runtime with global symbols, so it is the next to have this one.
  static const auto real =
      reinterpret_cast<decltype(&cudaMemcpyAsync)>(dlsym(RTLD_NEXT, "cudaMemcpyAsync"));
  const int status = real(to, from, bytes, kind, stream);
  const bool on_link = kind == kHostToDevice || kind == kDeviceToHost;
  return status == 0 && on_link ? real(to, from, bytes, kind, stream) : status;
}

#include <ATen/Parallel.h>

#include <twinmem/runtime/detail/torch/threads.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

std::shared_ptr<void> limit_torch_threads(int most) {
  const int former = at::get_num_threads();
  if (former <= most) return nullptr;
  log(LogLevel::Info, "several ranks run on this host, so this one uses ", most, " threads");
  at::set_num_threads(most);
  return {nullptr, [former, most](void* /*nothing*/) {
            if (at::get_num_threads() == most) at::set_num_threads(former);
          }};
}

}  // namespace twinmem::detail

#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem::detail {

/// The cores that the process may keep busy, by its affinity mask and its container's CPU quota.
int usable_core_count(const std::filesystem::path& root = "/");

/// The threads of a CPU update. Ranks on one host divide its cores, and some are left to the
/// launching and autograd threads. OMP_NUM_THREADS plays no part, since torchrun sets it to 1.
TWINMEM_API int cpu_thread_count();

/// Calls `work`, which must not throw, for each of `count` parts on those threads.
void for_each_part(std::int64_t count, const std::function<void(std::int64_t)>& work);

}  // namespace twinmem::detail

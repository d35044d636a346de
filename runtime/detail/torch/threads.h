#pragma once

#include <memory>

namespace twinmem::detail {

/// Lowers the number of PyTorch's CPU threads to `most`. Dropping the token gives the former number
/// back, unless the program has chosen another meanwhile.
std::shared_ptr<void> limit_torch_threads(int most);

}  // namespace twinmem::detail

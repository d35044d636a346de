#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/torch/saved_tensors.h>

namespace twinmem::detail {

class Activations;
struct Region;

/// The regions that one forward pass is inside of. See Note [Kept results].
struct OpenRegions {
  struct Hooked {
    UserHooks hooks;
    std::shared_ptr<void> kept_hooks;
    std::shared_ptr<Region> region;
  };

  /// Hooks that were there when the pass began belong to no region of its own.
  std::size_t outer_depth = user_hooks().depth;
  /// Innermost last.
  std::vector<Hooked> hooked;
  /// The ops that have run without gradients since the last save.
  std::shared_ptr<Region> without_gradients;
};

/// A stretch of one thread's forward pass in which activations are placed: a unit's forward, or the
/// scope of a C++ loop. It numbers what happens in it, so that each iteration gives the same names.
struct ForwardScope {
  std::weak_ptr<Activations> owner;
  /// Empty for the whole model.
  std::string name;
  int saved_count = 0;
  int op_count = 0;
  /// Nested scopes share it.
  std::shared_ptr<OpenRegions> regions;

  /// "activation 3 of layers.0".
  [[nodiscard]] std::string name_for(std::string_view what, int number) const;
};

/// The scope is this thread's innermost until it is dropped, which any thread may do.
std::shared_ptr<ForwardScope> open_forward_scope(std::weak_ptr<Activations> owner,
                                                 std::string name);
/// Null outside any, and during backward.
std::shared_ptr<ForwardScope> current_forward_scope();

}  // namespace twinmem::detail

#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include <absl/container/flat_hash_map.h>

#include <twinmem/runtime/detail/engine/engine.h>

// Note [Cast weights]
// ~~~~~~~~~~~~~~~~~~~
// Autocast makes a copy of each fp32 weight in a lower precision. Its cache holds those until the
// region ends, and autograd until backward. Emptying the cache would change the bits of a weight
// that is used twice, since the gradients would then be added in another precision.
//
// So each copy stays the tensor that it is, and gets the dispatch key. When memory is short, all
// but the latest few lose their memory. An op that then uses one casts the weight again, which
// gives the same bits and moves nothing. Before a weight changes, its copies get memory for good.
namespace twinmem::detail {

/// The copies that autocast has made of one runtime's weights. Calls need the Lock.
class Casts {
 public:
  explicit Casts(Engine& engine) : engine_(engine) {}

  void add(const at::Tensor& weight, const at::Tensor& copy);
  /// If `tensor` is on a copy, that has its values until the token is dropped. Otherwise null.
  std::shared_ptr<void> use(const at::Tensor& tensor);
  /// Frees the copies that are not in use, oldest first, until they take at most `bytes`.
  void shrink_to(std::int64_t bytes);
  /// Makes the copies of `weight`, or with null of all weights, independent of them.
  void settle(StorageKey weight = nullptr);
  /// See `Activations::stress`.
  void free_all() { crowded_ = frees_all_ = true; }

 private:
  struct Cast {
    WeakStorage storage;
    /// An alias of the weight.
    at::Tensor source;
    c10::ScalarType type;
    std::vector<std::int64_t> strides;
    std::int64_t bytes = 0;
    bool filled = true;
  };

  void fill(const std::shared_ptr<Cast>& cast, const c10::Storage& storage);
  void make_room();

  Engine& engine_;
  /// Whoever else holds an entry is using it.
  absl::flat_hash_map<StorageKey, std::shared_ptr<Cast>> by_storage_;
  std::size_t count_after_purge_ = 0;
  /// The copies that have memory, oldest first.
  std::deque<std::weak_ptr<Cast>> filled_;
  bool crowded_ = false;
  bool frees_all_ = false;
};

}  // namespace twinmem::detail

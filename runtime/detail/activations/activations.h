#pragma once

#include <memory>
#include <string>

#include <twinmem/runtime/detail/activations/casts.h>
#include <twinmem/runtime/detail/activations/kept_results.h>
#include <twinmem/runtime/detail/activations/saved_activations.h>

namespace twinmem::detail {

/// All that a runtime does about the memory that a forward pass leaves for backward. Calls need the
/// Lock, and none may come after `leave`.
class Activations final : public EngineClient, public std::enable_shared_from_this<Activations> {
 public:
  /// Null if the engine's policy does not place activations.
  static std::shared_ptr<Activations> create(Engine& engine);

  /// Places what this thread saves while the token lives. It is null if nothing can be saved.
  [[nodiscard]] std::shared_ptr<void> enter(std::string name);
  /// The weights on this storage, or with null any weights, are about to change.
  void before_weights_change(StorageKey weights = nullptr);
  void end_iteration(bool steady);
  /// Gives a graph that outlives the runtime ordinary tensors.
  void give_all_back();
  void leave();
  /// For tests with small models: places every activation, keeps every result that may be kept, and
  /// frees every cast weight, whether or not that is of any use.
  void stress();

  [[nodiscard]] SavedActivations& saved() const { return *saved_; }
  [[nodiscard]] KeptResults& kept() const { return *kept_; }
  [[nodiscard]] Casts& casts() { return casts_; }

 private:
  explicit Activations(Engine& engine);
  void before_use(Engine& engine, std::span<const Request> requests) override;
  void release_spare_pins() override;

  std::shared_ptr<SavedActivations> saved_;
  std::shared_ptr<KeptResults> kept_;
  Casts casts_;
};

}  // namespace twinmem::detail

#include <c10/core/GradMode.h>

#include <twinmem/runtime/detail/activations/activations.h>
#include <twinmem/runtime/detail/activations/regions.h>
#include <twinmem/runtime/detail/torch/autograd.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// Sends each save to the runtime whose forward the thread is in.
class Observer final : public SaveObserver {
 public:
  [[nodiscard]] bool listens_on_this_thread() const override {
    return recomputing_under_hooks() || current_forward_scope() != nullptr;
  }

  Interest before_save() override {
    const auto scope = current_forward_scope();
    Interest interest{.around_unpack = follow_save(scope.get())};
    if (!scope || user_hooks().depth > 0) return interest;
    const Lock lock;
    const auto owner = scope->owner.lock();
    interest.holds = owner && owner->saved().engaged();
    return interest;
  }

  std::shared_ptr<SavedStorage> hold(const c10::Storage& storage) override {
    const auto scope = current_forward_scope();
    const Lock lock;
    const auto owner = scope ? scope->owner.lock() : nullptr;
    return owner && owner->saved().engaged() ? owner->saved().hold(storage, *scope) : nullptr;
  }
};

}  // namespace

std::shared_ptr<Activations> Activations::create(Engine& engine) {
  if (!engine.start_placing_activations()) return nullptr;
  static auto* const observer = new Observer;
  observe_saves(*observer);
  intercept_costly_ops(&run_in_region);
  std::shared_ptr<Activations> made(new Activations(engine));
  engine.add_client(made);
  return made;
}

Activations::Activations(Engine& engine)
    : saved_(std::make_shared<SavedActivations>(engine)),
      kept_(std::make_shared<KeptResults>(engine)),
      casts_(engine) {}

std::shared_ptr<void> Activations::enter(std::string name) {
  if (running_backward_id() >= 0) return nullptr;
  // A reentrant checkpoint runs its units without gradients, inside a scope that has them.
  if (!c10::GradMode::is_enabled() && !current_forward_scope()) return nullptr;
  saved_->place_idle();
  return open_forward_scope(weak_from_this(), std::move(name));
}

void Activations::before_weights_change(StorageKey weights) {
  kept_->forget_results();
  casts_.settle(weights);
}

void Activations::before_use(Engine& engine, std::span<const Request> /*requests*/) {
  if (c10::GradMode::is_enabled() && running_backward_id() >= 0) engine.note_recomputation();
}

void Activations::release_spare_pins() {
  casts_.shrink_to(0);
  saved_->place_idle_unplanned();
}

void Activations::end_iteration(bool steady) {
  kept_->end_iteration(steady);
}

void Activations::give_all_back() {
  before_weights_change();
  saved_->give_all_back();
}

void Activations::stress() {
  saved_->place_all();
  kept_->keep_all();
  casts_.free_all();
}

void Activations::leave() {
  saved_->leave();
  kept_->leave();
}

}  // namespace twinmem::detail

#include <twinmem/runtime/detail/activations/activations.h>
#include <twinmem/runtime/detail/activations/op_watch.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

/// The innermost op of this thread is one whose arguments autocast converts, or that conversion.
thread_local bool autocasting = false;

/// Null unless `tensor` is a weight, or a view of one, of a runtime that places activations.
std::shared_ptr<Activations> activations_of_weight(const at::Tensor& tensor) {
  const Managed found = locate(tensor);
  for (const RuntimeCore* runtime : open_runtimes()) {
    const auto distribution = runtime->distribution();
    if ((found.engine == &runtime->engine() && found.entry().kind == TensorKind::Weight) ||
        (distribution && distribution->gathers(tensor))) {
      return runtime->activations();
    }
  }
  return nullptr;
}

}  // namespace

void before_writing(const at::Tensor& tensor) {
  if (const auto owner = activations_of_weight(tensor))
    owner->before_weights_change(storage_key(tensor));
}

OpWatch::OpWatch(const OpCall& call, bool autocasts) : outer_autocasts_(autocasting) {
  const bool converts = autocasting && call.info.converts;
  autocasting = false;
  if (!call.info.passes) {
    const auto arguments = call.arguments();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (call.info.writes[i] != 0) before_writing(tensor);
        // Filling a cast can give up the Lock, and the list can change meanwhile.
        for (std::size_t r = 0; r < open_runtimes().size(); ++r) {
          const auto owner = open_runtimes()[r]->activations();
          if (auto token = owner ? owner->casts().use(tensor) : nullptr)
            casts_in_use_.push_back(std::move(token));
        }
      });
    }
    if (converts) cast_weight_ = arguments.front().toTensor();
  }
  autocasting = autocasts || (converts && call.info.passes);
}

OpWatch::~OpWatch() {
  autocasting = outer_autocasts_;
}

void OpWatch::finish(const Stack& stack) const {
  if (!cast_weight_.defined()) return;
  const at::Tensor& copy = stack.back().toTensor();
  if (!runs_plainly() || copy.device() != cast_weight_.device()) return;
  const Lock lock;
  const auto owner = activations_of_weight(cast_weight_);
  if (owner) owner->casts().add(cast_weight_, copy);
}

}  // namespace twinmem::detail

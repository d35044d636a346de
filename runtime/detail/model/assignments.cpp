#include <vector>

#include <twinmem/runtime/detail/model/assignments.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/sharding/hooks.h>

namespace twinmem::detail {
namespace {

/// What is forgotten here is still adopted by the next forward or step.
constexpr std::size_t kMostRemembered = 8;

struct Assignment {
  std::weak_ptr<RuntimeCore> core;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  TensorKind kind;
};

std::vector<Assignment>& recent() {
  static auto* const assignments = new std::vector<Assignment>;
  return *assignments;
}

/// Returns false if it is too early.
bool adopt(const Assignment& assignment) {
  const auto core = assignment.core.lock();
  auto alive = assignment.tensor.lock();
  if (!core || core->closed() || !alive) return true;
  const at::Tensor tensor(std::move(alive));
  if (const ShardHooks* hooks = shard_hooks; hooks && hooks->is_sharded(tensor)) return true;
  const std::string name = core->data().name_of(tensor);
  if (name.empty() || block_of(tensor) != nullptr || !tensor.has_storage() ||
      tensor.device() != core->engine().backend().torch_device()) {
    return true;
  }
  // The right-hand side of the assignment outlives it for a moment, or for good.
  if (tensor.storage().use_count() > 1) return false;
  try {
    core->data().take(tensor, name, assignment.kind);
  } catch (const OutOfMemoryError&) {
    // What is pinned now has nothing to do with this tensor.
    return false;
  }
  return true;
}

}  // namespace

void expect_assignment(const at::Tensor& tensor) {
  const Block* block = block_of(tensor);
  if (block == nullptr || engine_of(*block).runtime == nullptr) return;
  Engine& engine = engine_of(*block);
  if (recent().size() == kMostRemembered) recent().erase(recent().begin());
  recent().push_back({engine.runtime->weak_from_this(),
                      decltype(Assignment::tensor)(tensor.getIntrusivePtr()),
                      engine.residency().entry(block->id()).kind});
}

void adopt_assigned() {
  if (recent().empty()) return;
  for (Assignment& assignment : std::exchange(recent(), {})) {
    if (!adopt(assignment)) recent().push_back(std::move(assignment));
  }
}

}  // namespace twinmem::detail

#include <vector>

#include <twinmem/runtime/detail/model/assignments.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/detail/torch/key.h>

namespace twinmem::detail {
namespace {

/// The list is bounded. The next forward or step still finds an assignment that was left off it.
constexpr std::size_t kMostRemembered = 8;

struct Assignment {
  std::weak_ptr<RuntimeCore> core;
  WeakTensor tensor;
  TensorKind kind;
};

std::vector<Assignment>& recent() {
  static auto* const assignments = new std::vector<Assignment>;
  return *assignments;
}

/// Manages the memory that was assigned. Returns false if that must be tried again later.
bool adopt(const Assignment& assignment) {
  const auto core = assignment.core.lock();
  const at::Tensor tensor = strong_tensor(assignment.tensor);
  if (!core || core->closed() || !tensor.defined() || gatherer_of(tensor)) return true;
  const std::string name = core->data().name_of(tensor);
  if (name.empty() || locate(tensor) || !tensor.has_storage() ||
      tensor.device() != core->engine().backend().torch_device()) {
    return true;
  }
  // The right-hand side of the assignment is still alive. It has no key, so its writes would be
  // missed.
  if (tensor.storage().use_count() > 1) return false;
  try {
    core->data().take(tensor, name, assignment.kind);
  } catch (const OutOfMemoryError&) {
    // An unrelated op may have pinned too much for now, so it is tried again later.
    return false;
  }
  return true;
}

}  // namespace

void expect_assignment(const at::Tensor& tensor) {
  RuntimeCore* runtime = runtime_of(tensor);
  if (runtime == nullptr) return;
  if (recent().size() == kMostRemembered) recent().erase(recent().begin());
  recent().push_back({runtime->weak_from_this(), weak_tensor(tensor), locate(tensor).entry().kind});
}

void assign_unseen(const at::Tensor& tensor, const at::Tensor& other) {
  const WithoutModes plainly;
  assign_data(tensor, other);
}

void adopt_assigned() {
  if (recent().empty()) return;
  for (Assignment& assignment : std::exchange(recent(), {})) {
    if (!adopt(assignment)) recent().push_back(std::move(assignment));
  }
}

}  // namespace twinmem::detail

#include <vector>

#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

std::vector<RuntimeCore*>& runtimes() {
  Lock::check_held();
  // Never destroyed: ops on managed tensors can run until the very end of the process.
  static auto* const list = new std::vector<RuntimeCore*>;
  return *list;
}

template <typename Test>
std::shared_ptr<Distribution> find_distribution(Test test) {
  for (const RuntimeCore* runtime : runtimes()) {
    if (auto found = runtime->distribution(); found && test(*found)) return found;
  }
  return nullptr;
}

}  // namespace

void add_open_runtime(RuntimeCore& runtime) {
  runtimes().push_back(&runtime);
}

void remove_open_runtime(RuntimeCore& runtime) {
  std::erase(runtimes(), &runtime);
}

std::span<RuntimeCore* const> open_runtimes() {
  return runtimes();
}

RuntimeCore* runtime_of(const at::Tensor& tensor) {
  const Engine* engine = locate(tensor).engine;
  for (RuntimeCore* runtime : runtimes()) {
    if (&runtime->engine() == engine) return runtime;
  }
  return nullptr;
}

std::shared_ptr<Distribution> gatherer_of(const at::Tensor& tensor) {
  return find_distribution([&](const Distribution& each) { return each.gathers(tensor); });
}

std::shared_ptr<Distribution> distribution_of(const at::Tensor& parameter) {
  return find_distribution(
      [&](const Distribution& each) { return each.share_of(parameter).has_value(); });
}

std::shared_ptr<Distribution> distribution_for(const OpCall& call) {
  return find_distribution([&](const Distribution& each) { return each.concerns(call); });
}

void note_write(const at::Tensor& tensor) {
  for (RuntimeCore* runtime : runtimes()) runtime->changes().note_write(tensor);
}

void add_uses(Pins& pins, std::span<const TensorAccess> uses) {
  // Ids are good only while the Lock is held, so none is looked up before the last gather.
  for (const auto& [tensor, access] : uses) {
    if (const auto gatherer = gatherer_of(*tensor)) pins.keep(gatherer->gather(*tensor, access));
  }
  for (const auto& [tensor, access] : uses) {
    pins.add(*tensor, access);
    // A batch norm counts as writing its buffers even in evaluation, so their versions decide.
    if (access != Access::Read && locate(*tensor)) note_write(*tensor);
  }
}

void add_uses(Pins& pins, std::span<const at::Tensor> tensors, Access access) {
  absl::InlinedVector<TensorAccess, 16> uses;
  for (const at::Tensor& tensor : tensors) uses.push_back({&tensor, access});
  add_uses(pins, uses);
}

}  // namespace twinmem::detail

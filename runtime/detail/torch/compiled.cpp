#include <optional>

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <twinmem/runtime/detail/activations/op_watch.h>
#include <twinmem/runtime/detail/model/open_runtimes.h>
#include <twinmem/runtime/detail/torch/compiled.h>
#include <twinmem/runtime/detail/torch/key.h>
#include <twinmem/runtime/detail/torch/op_call.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

void run_locally(std::span<const TensorAccess> uses, const std::vector<at::Tensor>& written,
                 absl::FunctionRef<void()> graph) {
  Pins all;
  Pins only_written;
  bool pinned = true;
  {
    const Lock lock;
    add_uses(all, uses);
    try {
      all.acquire();
    } catch (const OutOfMemoryError& too_much) {
      pinned = false;
      try {
        if (!all.can_run_in_place()) throw;
        add_uses(only_written, written, Access::Write);
        only_written.acquire();
      } catch (const OutOfMemoryError& error) {
        fail<OutOfMemoryError>(
            "a compiled graph takes too many managed tensors at once. Compile ",
            "a function of fewer, such as one block or one weight: ", error.what());
      }
      static bool warned = false;
      log(std::exchange(warned, true) ? LogLevel::Debug : LogLevel::Warning,
          "a compiled graph reads some tensors from host memory, which is slow: ", too_much.what());
    }
  }
  pinned ? graph() : all.run_in_place(graph);
}

}  // namespace

void run_compiled(std::vector<GraphInput> inputs, absl::FunctionRef<void()> graph) {
  static const c10::FunctionSchema schema = torch::jit::parseSchema(
      "inductor::compiled_graph(Tensor[] inputs, Tensor(a!)[] written) -> ()");
  static const OpInfo info{.writes = {0, 1}};
  // A graph may read what it writes in any way, so a written tensor is in both lists.
  std::vector<at::Tensor> managed;
  // `uses` points into it, so it must never grow past this.
  managed.reserve(inputs.size());
  std::vector<TensorAccess> uses;
  std::optional<OpWatch> watch;
  std::vector<at::Tensor> written;
  Stack stack;
  const OpCall call{schema, info, stack};
  std::shared_ptr<Distribution> distribution;
  {
    const Lock lock;
    for (const auto& [tensor, is_written] : inputs) {
      if (!tensor.key_set().has(kKey) && runtime_of(tensor) == nullptr) continue;
      uses.push_back({&managed.emplace_back(tensor), is_written ? Access::Write : Access::Read});
      if (is_written) written.push_back(tensor);
    }
    stack = {managed, written};
    watch.emplace(call, false);
    distribution = distribution_for(call);
  }
  inputs.clear();
  const auto run = [&] { run_locally(uses, written, graph); };
  distribution ? distribution->run_op(call, run) : run();
}

}  // namespace twinmem::detail

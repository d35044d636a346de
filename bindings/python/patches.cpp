// What twinmem's patches of PyTorch's Python code call.
#include <algorithm>

#include <twinmem/runtime/detail/engine/spilled_storages.h>
#include <twinmem/runtime/detail/torch/compiled.h>
#include <twinmem/runtime/detail/torch/saved_tensors.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

#include "torch_casts.h"

namespace twinmem::python {

void bind_patches(py::module_& module) {
  module.def("check_spilled", &detail::check_spilled, "storage"_a);
  module.def("copy_spilled", &detail::copy_spilled, "target"_a, "source"_a, WithoutGil());
  module.def(
      "run_compiled",
      [](const py::function& graph, const py::sequence& inputs, const py::object& written) {
        const py::object tensor_type = py::module_::import("torch").attr("Tensor");
        std::vector<detail::GraphInput> tensors;
        for (std::size_t i = 0; i < inputs.size(); ++i) {
          const py::object input = inputs[i];
          if (!py::isinstance(input, tensor_type)) continue;
          tensors.push_back({input.cast<at::Tensor>(), written.contains(i)});
        }
        py::object result;
        detail::run_compiled(std::move(tensors), [&] {
          const py::gil_scoped_acquire gil;
          result = graph(inputs);
        });
        return result;
      },
      "graph"_a, "inputs"_a, "written"_a);
  module.def(
      "with_originals",
      [](const py::object& unpack, py::handle context) -> py::tuple {
        py::tuple unpacked;
        const std::vector<at::Tensor> originals =
            detail::originals_unpacked_by([&] { unpacked = unpack(context); });
        if (originals.empty()) return unpacked;
        py::list saved(unpacked);
        auto next = originals.begin();
        for (std::size_t i = 0; i < saved.size() && next != originals.end(); ++i) {
          if (saved[i].is_none()) continue;
          const auto tensor = saved[i].cast<at::Tensor>();
          const auto found = std::find_if(next, originals.end(), [&](const at::Tensor& original) {
            return detail::is_same_view(original, tensor);
          });
          if (found == originals.end()) continue;
          saved[i] = *found;
          next = found + 1;
        }
        return {saved};
      },
      "unpack"_a, "context"_a);
}

}  // namespace twinmem::python

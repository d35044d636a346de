#include <twinmem/runtime/detail/torch/compiled.h>

#include "torch_casts.h"

namespace twinmem::python {

void bind_compiled(py::module_& module) {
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
}

}  // namespace twinmem::python

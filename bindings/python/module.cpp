#include <twinmem/stateful_tensor/detail/base/fail.h>

#include "bind.h"

namespace twinmem::python {

using detail::fail;

std::optional<Size> to_size(py::handle value, const char* what) {
  if (value.is_none()) return std::nullopt;
  try {
    if (py::isinstance<py::str>(value)) {
      return Size(value.attr("encode")("utf-8", "replace").cast<std::string>());
    }
    if (!py::isinstance<py::bool_>(value) && py::hasattr(value, "__float__")) {
      return Size(py::float_(py::reinterpret_borrow<py::object>(value)).cast<double>());
    }
  } catch (const std::exception& error) {
    fail<InvalidArgumentError>(what, ": ", error.what());
  }
  fail<InvalidArgumentError>(what, " must be a number or a text such as \"24GiB\", not ",
                             py::repr(value).cast<std::string>());
}

Place to_place(const std::string& name) {
  if (name == "host" || name == "cpu") return Place::Host;
  if (name == "device" || name == "cuda") return Place::Device;
  fail<InvalidArgumentError>("a place is \"host\" or \"device\", not \"", name, "\"");
}

TensorKind to_kind(py::handle kind) {
  for (std::size_t i = 0; i < kTensorKindCount; ++i) {
    if (kind.equal(py::cast(to_string(static_cast<TensorKind>(i)))))
      return static_cast<TensorKind>(i);
  }
  fail<InvalidArgumentError>(
      "a kind is weight, gradient, optimizer_state, activation or other, not ",
      py::repr(kind).cast<std::string>());
}

py::object from_kind(TensorKind kind) {
  // Never released: the interpreter is gone when static objects are destroyed.
  static PyObject* members = nullptr;
  if (members == nullptr) {
    members = py::tuple(py::module_::import("twinmem._kinds").attr("TensorKind")).release().ptr();
  }
  return py::reinterpret_borrow<py::tuple>(members)[static_cast<std::size_t>(kind)];
}

}  // namespace twinmem::python

PYBIND11_MODULE(_core, module) {
  using namespace twinmem::python;
  bind_errors();
  bind_tensors(module);
  bind_tracer(module);
  bind_placement(module);
  bind_runtime(module);
  bind_units(module);
  bind_traces(module);
  bind_optim(module);
  bind_checkpoints(module);
  bind_sharding(module);
  bind_patches(module);
  bind_tools(module);
  module.def("format_bytes", &twinmem::format_bytes, "bytes"_a);
}

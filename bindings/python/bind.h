#pragma once

#include <cxxabi.h>

#include <optional>
#include <string>

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <twinmem/placement/policies.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::python {

namespace py = pybind11;
using namespace py::literals;

/// Gives up the GIL while it lives. Unlike pybind11's guard, it survives the interpreter's exit.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      detail::park_thread();
    }
  }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

 private:
  PyThreadState* state_;
};

/// For calls that may wait for the device.
using WithoutGil = py::call_guard<ReleasedGil>;

void bind_errors();
void bind_tensors(py::module_& module);
void bind_tracer(py::module_& module);
void bind_placement(py::module_& module);
void bind_runtime(py::module_& module);
void bind_units(py::module_& module);
void bind_traces(py::module_& module);
void bind_optim(py::module_& module);
void bind_checkpoints(py::module_& module);
void bind_sharding(py::module_& module);
void bind_patches(py::module_& module);
void bind_tools(py::module_& module);

/// A number, a text or None. Anything else is an InvalidArgumentError that names `what`.
std::optional<Size> to_size(py::handle value, const char* what);
/// "host" or "cpu"; "device" or "cuda".
Place to_place(const std::string& name);
/// A name or a policy object.
PolicyChoice to_policy(py::handle policy);
TensorKind to_kind(py::handle kind);
py::object from_kind(TensorKind kind);

}  // namespace twinmem::python

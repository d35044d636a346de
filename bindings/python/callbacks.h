#pragma once

#include <memory>

#include <twinmem/runtime/detail/model/agreement.h>

#include "bind.h"

namespace twinmem::python {

/// A PolicyError that a Python exception led to, which Python gets back as its cause.
class RaisedInPolicy : public PolicyError {
 public:
  RaisedInPolicy(const std::string& message, py::error_already_set cause)
      : PolicyError(message), cause(std::move(cause)) {}

  py::error_already_set cause;
};

/// A Python exception on its way through a stage of a save or a load.
class RaisedInStage : public detail::RelayedError {
 public:
  explicit RaisedInStage(const py::error_already_set& cause)
      : RelayedError(py::str(cause.value()).attr("encode")("utf-8", "replace").cast<std::string>(),
                     cause.type().attr("__name__").cast<std::string>()),
        cause(cause) {}
  py::error_already_set cause;
};

/// Holds a Python object for C++ code that may drop it on any thread, with or without the GIL.
inline std::shared_ptr<py::object> held_by_cpp(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace twinmem::python

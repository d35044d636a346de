// Gives C++ errors their Python types, and lets the library give up the GIL while it waits.
#include <torch/csrc/Exceptions.h>

#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "callbacks.h"

namespace twinmem::python {
namespace {

/// The Python exception that led to `error`, or null.
py::object cause_of(const Error& error) {
  if (const auto* raised = dynamic_cast<const RaisedInPolicy*>(&error)) {
    const py::error_already_set& cause = raised->cause;
    if (cause.trace()) PyException_SetTraceback(cause.value().ptr(), cause.trace().ptr());
    return cause.value();
  }
  try {
    std::rethrow_if_nested(error);
  } catch (const Error& inner) {
    return cause_of(inner);
  } catch (const std::exception&) {
    return {};
  }
  return {};
}

void set_python_error(const Error& error) {
  const py::object cause = cause_of(error);
  // Ctrl-C and sys.exit() are no faults of the policy that they interrupt.
  if (cause && !py::isinstance(cause, PyExc_Exception)) {
    py::set_error(py::type::of(cause), cause);
    return;
  }
  const py::object type = py::module_::import("twinmem._errors").attr(detail::type_name(error));
  const py::object value = type(py::bytes(error.what()).attr("decode")("utf-8", "replace"));
  if (cause) value.attr("__cause__") = cause;
  py::set_error(type, value);
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);
  }
}

/// PyTorch turns any other C++ exception into RuntimeError, but hands a python_error on as it is.
void rethrow_as_python_error(const Error& error) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  set_python_error(error);
  python_error carried;
  carried.persist();
  throw std::move(carried);
}

void* release_gil() {
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
}

}  // namespace

void bind_errors() {
  py::register_local_exception_translator(&translate);
  detail::set_language_hooks(
      {.before_blocking = &release_gil,
       .after_blocking =
           [](void* state) { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); },
       .rethrow_through_torch = &rethrow_as_python_error});
}

}  // namespace twinmem::python

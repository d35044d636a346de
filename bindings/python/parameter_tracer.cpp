#include "parameter_tracer.h"

#include <pybind11/native_enum.h>
#include <pybind11/typing.h>

#include <twinmem/runtime/parameter_tracer.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

#include "callbacks.h"
#include "torch_casts.h"

namespace twinmem::python {
namespace {

class PythonHook final : public OpHook {
 public:
  explicit PythonHook(py::object hook) : hook_(held_by_cpp(std::move(hook))) {}

  void pre_forward(const TracedOp& op) override { call("pre_forward", op); }
  void post_forward(const TracedOp& op) override { call("post_forward", op); }
  void pre_backward(const TracedOp& op) override { call("pre_backward", op); }
  void post_backward(const TracedOp& op) override { call("post_backward", op); }

 private:
  void call(const char* method, const TracedOp& op) const {
    const py::gil_scoped_acquire gil;
    // An op can end with a Python exception already raised.
    const py::error_scope raised;
    hook_->attr(method)(TracedOp(op));
  }

  std::shared_ptr<py::object> hook_;
};

}  // namespace

void bind_parameter_tracer(py::module_& module) {
  py::native_enum<TrainingPhase>(module, "TrainingPhase", "enum.Enum")
      .value("FORWARD", TrainingPhase::Forward)
      .value("BACKWARD", TrainingPhase::Backward)
      .finalize();

  py::class_<TracedOp>(module, "TracedOp",
                       "The forward or the backward of one PyTorch op that takes parameters.")
      .def_readonly("name", &TracedOp::name)
      .def_readonly("backward", &TracedOp::backward)
      .def_readonly("phase", &TracedOp::phase)
      .def_property_readonly("parameters",
                             [](const TracedOp& op) {
                               py::typing::Dict<std::string, at::Tensor> by_name;
                               for (const auto& [name, tensor] : op.parameters) {
                                 by_name[py::str(name)] = tensor;
                               }
                               return by_name;
                             })
      .def_readonly("model_bytes", &TracedOp::model_bytes)
      .def_readonly("non_model_bytes", &TracedOp::non_model_bytes)
      .def("__repr__", [](const TracedOp& op) {
        return detail::text("TracedOp(", op.name, op.backward ? ", backward" : "",
                            ", model_bytes=", op.model_bytes,
                            ", non_model_bytes=", op.non_model_bytes, ")");
      });

  py::class_<ParameterTracer>(module, "ParameterTracer")
      .def(py::init([](std::optional<at::ScalarType> dtype, py::handle device) {
        return std::make_unique<ParameterTracer>(ModelTensors{},
                                                 ParameterTracerOptions{to_device(device), dtype});
      }))
      .def("set_model",
           [](ParameterTracer& tracer, const Named& weights, const Named& buffers) {
             tracer.set_model({to_named(weights), to_named(buffers)});
           })
      .def("begin", &ParameterTracer::begin, WithoutGil())
      .def("input", &ParameterTracer::input, WithoutGil())
      .def("backward", &ParameterTracer::backward, WithoutGil())
      .def("close", &ParameterTracer::close, WithoutGil())
      .def("add_hook",
           [](ParameterTracer& tracer, py::object hook) {
             tracer.add_hook(std::make_shared<PythonHook>(std::move(hook)));
           })
      .def("switch_phase", [](ParameterTracer& tracer,
                              TrainingPhase phase) { return Token{tracer.switch_phase(phase)}; })
      .def_property_readonly("running", &ParameterTracer::running)
      .def_property_readonly("phase", &ParameterTracer::phase)
      .def_property_readonly("ops", &ParameterTracer::ops)
      .def_property_readonly("model_data_list", &ParameterTracer::model_data_list)
      .def_property_readonly("non_model_data_list", &ParameterTracer::non_model_data_list)
      .def_property_readonly(
          "parameter_order",
          [](const ParameterTracer& tracer) { return to_pairs(tracer.parameter_order()); })
      .def_property_readonly("device",
                             [](const ParameterTracer& tracer) { return tracer.device(); });
}

}  // namespace twinmem::python

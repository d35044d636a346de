#include <pybind11/native_enum.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/moves.h>

#include "torch_casts.h"

namespace twinmem::python {
namespace {

using detail::fail;

Where to_where(py::handle where) {
  if (py::isinstance<Device>(where)) return where.cast<Device>();
  const auto name = py::str(where).cast<std::string>();
  if (name.starts_with("cuda") && name != "cuda") return Device(name);
  return to_place(name);
}

AnyTensor to_any(py::handle tensor) {
  if (py::isinstance<StatefulTensor>(tensor)) return tensor.cast<StatefulTensor&>();
  if (py::isinstance(tensor, py::module_::import("torch").attr("Tensor")))
    return tensor.cast<at::Tensor>();
  fail<InvalidArgumentError>("expected a Tensor or a StatefulTensor, not ",
                             py::repr(py::type::of(tensor)).cast<std::string>());
}

void bind_device(py::module_& module) {
  py::class_<Token>(module, "Token")
      .def("__enter__", [](const Token&) {})
      .def("__exit__", [](Token& token, const py::args&) { token.held.reset(); });

  py::class_<Device>(module, "Device", "A GPU, or an emulated device that computes on the CPU.")
      .def(py::init(
               [](py::handle name, py::handle capacity, std::optional<double> bytes_per_second) {
                 return Device(py::str(name).cast<std::string>(),
                               {to_size(capacity, "capacity"), bytes_per_second});
               }),
           "name"_a = "auto", "capacity"_a = py::none(), "bytes_per_second"_a = py::none())
      .def_property_readonly("name", &Device::name)
      .def_property_readonly("torch_device", &Device::torch_device)
      .def_property_readonly("total_bytes", &Device::total_bytes)
      .def_property_readonly("capacity", &Device::capacity)
      .def_property_readonly("allocated_bytes", &Device::allocated_bytes)
      .def_property_readonly("memory_fraction", &Device::memory_fraction)
      .def("set_memory_fraction", &Device::set_memory_fraction, "fraction"_a)
      .def("scope", [](const Device& device) { return Token{device.scope()}; })
      .def("synchronize", &Device::synchronize, WithoutGil())
      .def("inject_delays", &Device::inject_delays, "most_seconds"_a, "seed"_a = 0)
      .def("__eq__", &Device::operator==, py::is_operator())
      .def("__hash__",
           [](const Device& device) { return std::hash<void*>()(device.state().get()); })
      .def("__repr__", [](const Device& device) {
        return detail::text("Device(", device.name(), ", capacity ",
                            format_bytes(device.capacity()), ")");
      });
}

void bind_stateful_tensor(py::module_& module) {
  py::native_enum<TensorState>(module, "TensorState", "enum.Enum")
      .value("FREE", TensorState::Free)
      .value("HOLD", TensorState::Hold)
      .value("HOLD_AFTER_FWD", TensorState::HoldAfterFwd)
      .value("HOLD_AFTER_BWD", TensorState::HoldAfterBwd)
      .value("COMPUTE", TensorState::Compute)
      .finalize();

  py::class_<StatefulTensor, std::shared_ptr<StatefulTensor>>(module, "StatefulTensor",
                                                              "A payload and its state.")
      .def(py::init([](const std::optional<at::Tensor>& payload, std::optional<TensorState> state,
                       const std::string& name, py::handle kind) {
             return std::make_shared<StatefulTensor>(payload.value_or(at::Tensor()), name, state,
                                                     to_kind(kind));
           }),
           "payload"_a = py::none(), "state"_a = py::none(), py::kw_only(), "name"_a = "",
           "kind"_a = "other")
      .def_property_readonly("payload",
                             [](const StatefulTensor& tensor) -> std::optional<at::Tensor> {
                               const ReleasedGil released;
                               const at::Tensor payload = tensor.payload();
                               return payload.defined() ? std::optional(payload) : std::nullopt;
                             })
      .def_property_readonly("state", &StatefulTensor::state)
      .def_property_readonly("on_device", &StatefulTensor::on_device)
      .def_property_readonly("bytes", &StatefulTensor::bytes)
      .def_property_readonly("name", &StatefulTensor::name)
      .def_property_readonly("kind",
                             [](const StatefulTensor& tensor) { return from_kind(tensor.kind()); })
      .def("trans_state", &StatefulTensor::trans_state, "state"_a, "read_only"_a = false)
      .def("payload_copy", &StatefulTensor::payload_copy, "values"_a, WithoutGil())
      .def("payload_reset", &StatefulTensor::payload_reset, "payload"_a, WithoutGil())
      .def("payload_relay", &StatefulTensor::payload_relay, "other"_a, WithoutGil())
      .def("set_null", &StatefulTensor::set_null)
      .def(
          "move_to",
          [](StatefulTensor& tensor, py::handle where) { tensor.move_to(to_where(where)); },
          "where"_a)
      .def("__repr__", [](const StatefulTensor& tensor) {
        return detail::text("StatefulTensor(\"", tensor.name(), "\", ", to_string(tensor.state()),
                            ", ", format_bytes(tensor.bytes()),
                            tensor.on_device() ? " on the device)" : " on the host)");
      });
}

}  // namespace

std::vector<NamedTensor> to_named(const Named& pairs) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(pairs.size());
  for (const auto& [name, tensor] : pairs) tensors.push_back({name, tensor});
  return tensors;
}

Named to_pairs(const std::vector<NamedTensor>& tensors) {
  Named pairs;
  pairs.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) pairs.emplace_back(name, tensor);
  return pairs;
}

Device to_device(py::handle device) {
  return py::isinstance<Device>(device) ? device.cast<Device>()
                                        : Device(py::str(device).cast<std::string>());
}

void bind_tensors(py::module_& module) {
  bind_device(module);
  bind_stateful_tensor(module);
  module.def(
      "tensor_move",
      [](py::handle source, py::handle target) { tensor_move(to_any(source), to_any(target)); },
      "source"_a, "target"_a);
  module.def(
      "move_inline",
      [](py::handle tensor, py::handle where) { move_inline(to_any(tensor), to_where(where)); },
      "tensor"_a, "where"_a);
  module.def("move_to_cpu", [](py::handle tensor) { move_to_cpu(to_any(tensor)); }, "tensor"_a);
  module.def(
      "memory_usage",
      [](py::handle tensor) {
        const MemoryUsage usage = memory_usage(to_any(tensor));
        return std::pair(usage.device_bytes, usage.host_bytes);
      },
      "tensor"_a, "The tensor's bytes on the device and on the host.");
  module.def("alloc_storage", &alloc_storage, "tensor"_a);
  module.def("free_storage", &free_storage, "tensor"_a);
}

}  // namespace twinmem::python

#include <twinmem/runtime/detail/model/assignments.h>
#include <twinmem/runtime/detail/model/runtime_core.h>
#include <twinmem/runtime/stateful_tensor_manager.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "policy_owner.h"
#include "torch_casts.h"

namespace twinmem::python {
namespace {

void bind_statistics(py::module_& module) {
  const auto by_kind = [](auto member) {
    return [member](const IterationStats& stats) {
      py::dict bytes;
      for (std::size_t kind = 0; kind < kTensorKindCount; ++kind) {
        bytes[py::cast(to_string(static_cast<TensorKind>(kind)))] = (stats.*member).at(kind);
      }
      return bytes;
    };
  };
  py::class_<IterationStats>(module, "IterationStats",
                             "What one iteration moved, or the sum over all.")
      .def_readonly("iteration", &IterationStats::iteration)
      .def_readonly("steady", &IterationStats::steady)
      .def_readonly("h2d_bytes", &IterationStats::h2d_bytes)
      .def_readonly("d2h_bytes", &IterationStats::d2h_bytes)
      .def_readonly("move_volume", &IterationStats::move_volume)
      .def_property_readonly("h2d_bytes_by_kind", by_kind(&IterationStats::h2d_bytes_by_kind))
      .def_property_readonly("d2h_bytes_by_kind", by_kind(&IterationStats::d2h_bytes_by_kind))
      .def_readonly("evictions", &IterationStats::evictions)
      .def_readonly("peak_model_bytes", &IterationStats::peak_model_bytes)
      .def_readonly("peak_device_bytes", &IterationStats::peak_device_bytes)
      .def_readonly("peak_host_bytes", &IterationStats::peak_host_bytes)
      .def_readonly("peak_activation_bytes", &IterationStats::peak_activation_bytes)
      .def_readonly("kept_bytes", &IterationStats::kept_bytes)
      .def_readonly("cpu_share", &IterationStats::cpu_share)
      .def_readonly("disk_read_bytes", &IterationStats::disk_read_bytes)
      .def_readonly("disk_written_bytes", &IterationStats::disk_written_bytes)
      .def_readonly("peak_disk_bytes", &IterationStats::peak_disk_bytes)
      .def_readonly("disk_busy_seconds", &IterationStats::disk_busy_seconds)
      .def_readonly("disk_wait_seconds", &IterationStats::disk_wait_seconds)
      .def_property_readonly("stall_seconds",
                             [](const IterationStats& stats) {
                               const ReleasedGil released;
                               return stats.stall_seconds();
                             })
      .def("__repr__", [](const IterationStats& stats) {
        return detail::text("IterationStats(iteration=", stats.iteration,
                            ", h2d_bytes=", stats.h2d_bytes, ", d2h_bytes=", stats.d2h_bytes,
                            ", evictions=", stats.evictions,
                            ", peak_model_bytes=", stats.peak_model_bytes,
                            ", peak_device_bytes=", stats.peak_device_bytes, ")");
      });

  py::class_<Ledger>(module, "Ledger", "Bytes of payload by place and state.")
      .def(
          "bytes",
          [](const Ledger& ledger, const std::string& place, std::optional<TensorState> state) {
            return state ? ledger.bytes(to_place(place), *state) : ledger.bytes(to_place(place));
          },
          "place"_a, "state"_a = py::none());
}

void bind_managers(py::module_& module) {
  py::class_<Manager, std::shared_ptr<Manager>>(module, "Manager")
      .def("end_iteration", &Manager::end_iteration, WithoutGil())
      .def_property_readonly("cpu_gpu_move_volume", &Manager::cpu_gpu_move_volume)
      .def_property_readonly("last_iteration", &Manager::last_iteration)
      .def_property_readonly("history", &Manager::history)
      .def_property_readonly("totals", &Manager::totals)
      .def(
          "model_bytes",
          [](const Manager& manager, const std::string& place) {
            return manager.model_bytes(to_place(place));
          },
          "place"_a = "device")
      .def_property_readonly("warmup", &Manager::warmup)
      .def_property_readonly("memory_stats", &Manager::memory_stats)
      .def_property_readonly("device", [](const Manager& manager) { return manager.device(); });

  py::class_<StatefulTensorManager, Manager, std::shared_ptr<StatefulTensorManager>>(
      module, "StatefulTensorManager", "Places stateful tensors for a loop that owns them.",
      policy_is_collectable<StatefulTensorManager>())
      .def(py::init([](py::handle device, py::handle policy, py::handle memory_limit,
                       py::handle model_data_limit, py::handle host_limit, py::handle disk,
                       py::handle disk_limit) {
             const Limits limits{to_size(memory_limit, "memory_limit"),
                                 to_size(model_data_limit, "model_data_limit"),
                                 to_size(host_limit, "host_limit"), to_folder(disk),
                                 to_size(disk_limit, "disk_limit")};
             const PolicyChoice choice = to_policy(policy);
             return std::shared_ptr<StatefulTensorManager>(
                 new StatefulTensorManager(to_device(device), choice, limits),
                 PolicyOwner<StatefulTensorManager>{choice.get()});
           }),
           "device"_a = "auto", "policy"_a = "auto", py::kw_only(), "memory_limit"_a = py::none(),
           "model_data_limit"_a = py::none(), "host_limit"_a = py::none(), "disk"_a = py::none(),
           "disk_limit"_a = py::none())
      .def("register", &StatefulTensorManager::register_tensor, "tensor"_a, WithoutGil())
      .def("unregister", &StatefulTensorManager::unregister_tensor, "tensor"_a, WithoutGil())
      .def("adjust_layout", &StatefulTensorManager::adjust_layout, WithoutGil())
      .def("reset", &StatefulTensorManager::reset, WithoutGil())
      .def_property_readonly("ledger", &StatefulTensorManager::ledger);
}

/// The model's hooks keep the runtime alive, so when Python drops it the model is going too, and
/// copying everything back would be wasted.
void drop_runtime(Runtime* runtime) {
  if (detail::in_forked_child()) return;
  detail::Lock::run_when_idle([runtime] {
    const std::unique_ptr<Runtime> owned(runtime);
    owned->core().abandon();
  });
}

}  // namespace

std::optional<std::filesystem::path> to_folder(py::handle disk) {
  if (disk.is_none()) return std::nullopt;
  const py::module_ os = py::module_::import("os");
  if (!py::isinstance<py::str>(disk) && !py::isinstance(disk, os.attr("PathLike"))) {
    detail::fail<InvalidArgumentError>("disk must be the path of a folder, not ",
                                       py::repr(disk).cast<std::string>());
  }
  return os.attr("path").attr("expanduser")(disk).cast<std::filesystem::path>();
}

ActivationMode to_activation_mode(py::handle mode) {
  if (mode.equal(py::str("auto"))) return ActivationMode::Auto;
  if (mode.equal(py::str("resident"))) return ActivationMode::Resident;
  detail::fail<InvalidArgumentError>("activations is \"auto\" or \"resident\", not ",
                                     py::repr(mode).cast<std::string>());
}

void bind_runtime(py::module_& module) {
  bind_statistics(module);
  bind_managers(module);
  module.def("trust_ops", &trust_ops, "op_namespace"_a,
             "Believes what the schemas of this namespace's ops say about writes, so that frozen "
             "weights which they read are not copied back.");
  module.def("check_member_name", &detail::RuntimeCore::check_member_name);
  module.def("assign_data", &detail::assign_unseen);

  py::class_<Runtime, Manager, std::shared_ptr<Runtime>>(module, "Runtime",
                                                         policy_is_collectable<Runtime>())
      .def(py::init([](const Named& weights, const Named& buffers, py::handle device,
                       py::handle memory_limit, py::handle model_data_limit, py::handle host_limit,
                       py::handle policy, py::handle activations, py::handle disk,
                       py::handle disk_limit) {
        const ManageOptions options{to_device(device),
                                    to_size(memory_limit, "memory_limit"),
                                    to_size(model_data_limit, "model_data_limit"),
                                    to_size(host_limit, "host_limit"),
                                    to_policy(policy),
                                    std::nullopt,
                                    to_activation_mode(activations),
                                    to_folder(disk),
                                    to_size(disk_limit, "disk_limit")};
        const ReleasedGil released;
        // Python looks tensors up in the module, and may fill those on the meta device itself.
        std::shared_ptr<Runtime> runtime(new Runtime({}, options),
                                         PolicyOwner<Runtime>{options.policy.get(), &drop_runtime});
        runtime->core().take_model({to_named(weights), to_named(buffers)});
        return runtime;
      }))
      .def("stress_activations", [](Runtime& runtime) { runtime.core().stress_activations(); })
      .def_property_readonly("has_disk",
                             [](Runtime& runtime) { return runtime.core().engine().has_disk(); })
      .def(
          "take_local_gradient",
          [](Runtime& runtime, const at::Tensor& weight, const at::Tensor& gradient, bool is_new) {
            runtime.core().take_local_gradient(weight, gradient, is_new);
          },
          WithoutGil())
      .def("check_room_beside_files",
           [](Runtime& runtime) { runtime.core().check_room_beside_files(); })
      .def("mark_filled", [](Runtime& runtime) { runtime.core().mark_filled(); })
      .def("give_up_filling", [](Runtime& runtime) { runtime.core().give_up_filling(); })
      .def(
          "take_more",
          [](Runtime& runtime, const Named& weights, const Named& buffers) {
            runtime.core().take_more({to_named(weights), to_named(buffers)});
          },
          WithoutGil())
      .def("watch_changes",
           [](Runtime& runtime, const std::vector<at::Tensor>& tensors) {
             runtime.core().watch_changes(tensors);
           })
      .def("remember",
           [](Runtime& runtime, const std::vector<at::Tensor>& tensors) {
             runtime.core().remember(tensors);
           })
      .def("guard_joining",
           [](Runtime& runtime, bool loose) {
             return Token{runtime.core().guard(loose ? "manage_tensors" : "manage_module")};
           })
      .def("holds",
           [](Runtime& runtime, const at::Tensor& tensor) { return runtime.core().holds(tensor); })
      .def("taken_as", [](Runtime& runtime,
                          const at::Tensor& tensor) { return runtime.core().taken_as(tensor); })
      .def("place_state",
           [](Runtime& runtime, const at::Tensor& weight, const std::string& key,
              const at::Tensor& state) { runtime.core().place_state(weight, key, state); })
      .def(
          "quiesce",
          [](Runtime& runtime, const std::string& operation) {
            runtime.core().quiesce(operation.c_str());
          },
          WithoutGil())
      .def(
          "settle", [](Runtime& runtime) { runtime.core().settle(); }, WithoutGil())
      .def("guard_step", [](Runtime& runtime) { return Token{runtime.core().guard_step()}; })
      .def("has_room",
           [](Runtime& runtime, std::int64_t bytes) { return runtime.core().has_room(bytes); })
      .def_property_readonly("trains_here",
                             [](const Runtime& runtime) { return runtime.core().trains_here(); })
      .def_property_readonly(
          "gradients_arrived",
          [](const Runtime& runtime) { return runtime.core().gradients_arrived(); })
      .def("suspend", &Runtime::suspend, WithoutGil())
      .def(
          "use",
          [](Runtime& runtime, const std::vector<at::Tensor>& tensors, bool write) {
            return Token{runtime.use(tensors, write)};
          },
          WithoutGil())
      .def("close", &Runtime::close, WithoutGil())
      .def_property_readonly("closed", &Runtime::closed)
      .def("check_training",
           [](Runtime& runtime, const std::vector<std::int64_t>& new_sizes, std::int64_t op_bytes,
              const at::Tensor& weight) {
             detail::Growth growth{.tensor_count = std::ssize(new_sizes)};
             for (const std::int64_t bytes : new_sizes) {
               growth.bytes += bytes;
               growth.largest_bytes = std::max(growth.largest_bytes, bytes);
             }
             runtime.core().check_training(growth, op_bytes, weight);
           })
      .def("take_weights",
           [](Runtime& runtime, const std::vector<at::Tensor>& weights, const py::list& names) {
             const auto name_at = [&](std::size_t i) {
               return i < names.size() ? names[i].cast<std::string>() : "";
             };
             runtime.core().take_weights(weights, name_at);
           })
      .def("take_state", [](Runtime& runtime, const at::Tensor& weight, const std::string& key,
                            const at::Tensor& state,
                            bool is_new) { runtime.core().take_state(weight, key, state, is_new); })
      .def("begin_step",
           [](Runtime& runtime, bool adopt) { return Token{runtime.core().begin_step(adopt)}; })
      .def_property_readonly("batch_bytes",
                             [](const Runtime& runtime) { return runtime.core().batch_bytes(); });
}

}  // namespace twinmem::python

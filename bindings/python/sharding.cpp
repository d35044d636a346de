#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <twinmem/runtime/detail/sharding/host_allowance.h>
#include <twinmem/runtime/detail/sharding/rank_group.h>
#include <twinmem/runtime/sharded_param.h>
#include <twinmem/runtime/sharded_runtime.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

#include "torch_casts.h"

namespace twinmem::python {
namespace {

/// When Python drops a runtime the model is going too, so nothing is copied back.
void drop_sharded(ShardedRuntime* runtime) {
  if (detail::in_forked_child()) return;
  detail::Lock::run_when_idle([runtime] {
    const std::unique_ptr<ShardedRuntime> owned(runtime);
    owned->abandon();
  });
}

c10::intrusive_ptr<c10d::ProcessGroup> to_group(py::handle process_group) {
  return c10::intrusive_ptr<c10d::ProcessGroup>::unsafe_reclaim_from_nonowning(
      process_group.cast<c10d::ProcessGroup*>());
}

std::shared_ptr<ShardedRuntime> shard(const Named& weights, const Named& buffers,
                                      py::handle process_group, py::handle device,
                                      py::handle memory_limit, py::handle model_data_limit,
                                      py::handle host_limit, py::handle policy,
                                      py::handle activations, py::handle disk,
                                      py::handle disk_limit, bool keep_gathered,
                                      py::handle chunk_size, bool whole_blocks, bool same_path) {
  const auto group = to_group(process_group);
  const ManageOptions options{to_device(device),
                              to_size(memory_limit, "memory_limit"),
                              to_size(model_data_limit, "model_data_limit"),
                              to_size(host_limit, "host_limit"),
                              to_policy(policy),
                              std::nullopt,
                              to_activation_mode(activations),
                              to_folder(disk),
                              to_size(disk_limit, "disk_limit")};
  const Sharding sharding{keep_gathered, to_size(chunk_size, "chunk_size"), whole_blocks,
                          same_path};
  const ReleasedGil released;
  return {ShardedRuntime::create_unfilled({to_named(weights), to_named(buffers)}, group, options,
                                          sharding)
              .release(),
          &drop_sharded};
}

void bind_rank_stats(py::module_& module) {
  py::class_<RankStats>(module, "RankStats", "One rank's figures, or their sum over the ranks.")
      .def(py::init<>())
      .def_readonly("h2d_bytes", &RankStats::h2d_bytes)
      .def_readonly("d2h_bytes", &RankStats::d2h_bytes)
      .def_readonly("move_volume", &RankStats::move_volume)
      .def_readonly("evictions", &RankStats::evictions)
      .def_readonly("gathered_bytes", &RankStats::gathered_bytes)
      .def_readonly("reduced_bytes", &RankStats::reduced_bytes)
      .def_readonly("share_bytes", &RankStats::share_bytes)
      .def_readonly("peak_chunk_bytes", &RankStats::peak_chunk_bytes)
      .def_readonly("peak_model_bytes", &RankStats::peak_model_bytes)
      .def_readonly("rounds", &RankStats::rounds)
      .def(
          "__add__", [](RankStats sum, const RankStats& other) { return sum += other; },
          py::is_operator())
      .def("__repr__", [](const RankStats& stats) {
        return detail::text(
            "RankStats(move_volume=", stats.move_volume, ", gathered_bytes=", stats.gathered_bytes,
            ", reduced_bytes=", stats.reduced_bytes, ", share_bytes=", stats.share_bytes,
            ", peak_model_bytes=", stats.peak_model_bytes, ")");
      });
}

void bind_sharded_runtime(py::module_& module) {
  const auto as_token = [](auto method) {
    return [method](ShardedRuntime& runtime) { return Token{(runtime.*method)()}; };
  };
  py::class_<ShardedRuntime, std::shared_ptr<ShardedRuntime>>(module, "ShardedRuntime")
      .def(py::init(&shard), "weights"_a, "buffers"_a, "process_group"_a, "device"_a,
           "memory_limit"_a, "model_data_limit"_a, "host_limit"_a, "policy"_a, "activations"_a,
           "disk"_a, "disk_limit"_a, "keep_gathered"_a, "chunk_size"_a, "whole_blocks"_a,
           "same_path"_a)
      .def_property_readonly("local", &ShardedRuntime::local)
      .def("begin_step", as_token(&ShardedRuntime::begin_step), WithoutGil())
      .def("no_sync", as_token(&ShardedRuntime::no_sync), WithoutGil())
      .def("local_shares", as_token(&ShardedRuntime::local_shares), WithoutGil())
      .def(
          "use",
          [](ShardedRuntime& runtime, const std::vector<at::Tensor>& tensors, bool write) {
            return Token{runtime.use(tensors, write)};
          },
          WithoutGil())
      .def("end_forward", &ShardedRuntime::end_forward, WithoutGil())
      .def("barrier", &ShardedRuntime::barrier, "doing"_a, WithoutGil())
      .def("share_range", &ShardedRuntime::share_range, "weight"_a)
      .def("assemble", &ShardedRuntime::assemble, "weight"_a, "share"_a, WithoutGil())
      .def("rank_stats", &ShardedRuntime::rank_stats, "totals"_a)
      .def("stats_by_rank", &ShardedRuntime::stats_by_rank, "totals"_a, WithoutGil())
      .def_property_readonly("rank", &ShardedRuntime::rank)
      .def_property_readonly("ranks", &ShardedRuntime::ranks)
      .def_property_readonly("ranks_on_host", &ShardedRuntime::ranks_on_host)
      .def_property_readonly("chunk_bytes", &ShardedRuntime::chunk_bytes)
      .def("close", &ShardedRuntime::close, "gather"_a, WithoutGil());
}

/// What ranks that PyTorch shards need of a node, as those of a ShardedRuntime do.
void bind_node(py::module_& module) {
  using detail::HostAllowance;
  py::class_<HostAllowance>(module, "HostAllowance")
      .def_readonly("ranks_on_host", &HostAllowance::ranks_on_host)
      .def_readonly("host_limit_bytes", &HostAllowance::host_limit_bytes)
      .def_readonly("cores", &HostAllowance::cores)
      .def("take_cores", [](const HostAllowance& self) { return Token{self.take_cores()}; });
  module.def("describe_host", [](const Device& device, std::int64_t freed_bytes) {
    return detail::HostView::of_this_rank(device, freed_bytes).to_text();
  });
  module.def("divide_host", &detail::divide_host, "views"_a, "rank"_a);
  module.def("warm_up_collectives", [](py::handle process_group, const Device& device) {
    const auto group = to_group(process_group);
    const ReleasedGil released;
    detail::RankGroup(group, device.torch_device()).warm_up(device);
  });
}

void bind_sharded_param(py::module_& module) {
  py::class_<ShardedTensor, StatefulTensor, std::shared_ptr<ShardedTensor>>(
      module, "ShardedTensor", "A stateful tensor whose payload is whole or one rank's shard.")
      .def(py::init([](const at::Tensor& whole, std::optional<TensorState> state,
                       const std::string& name, py::handle kind) {
             return std::make_shared<ShardedTensor>(whole, name, state, to_kind(kind));
           }),
           "whole"_a, "state"_a = py::none(), py::kw_only(), "name"_a = "", "kind"_a = "other")
      .def_property_readonly(
          "origin_shape",
          [](const ShardedTensor& tensor) {
            return py::module_::import("torch").attr("Size")(tensor.origin_shape());
          })
      .def_property_readonly("origin_numel", &ShardedTensor::origin_numel)
      .def_property_readonly("origin_dtype", &ShardedTensor::origin_dtype)
      .def_property("is_sharded", &ShardedTensor::is_sharded, &ShardedTensor::set_sharded)
      .def("shard", &ShardedTensor::shard, "rank"_a, "ranks"_a, WithoutGil())
      .def("unshard", &ShardedTensor::unshard, "gathered"_a, WithoutGil());

  py::class_<ShardedParam>(module, "ShardedParam", "A weight and its saved gradient.")
      .def(py::init<const at::Tensor&, const std::string&>(), "whole"_a, py::kw_only(),
           "name"_a = "")
      .def_property_readonly("data", &ShardedParam::data)
      .def_property_readonly("saved_grad", &ShardedParam::saved_grad)
      .def("register_with", &ShardedParam::register_with, "manager"_a, WithoutGil())
      .def(
          "memory_usage",
          [](const ShardedParam& param) {
            const MemoryUsage usage = param.memory_usage();
            return std::pair(usage.device_bytes, usage.host_bytes);
          },
          "Both tensors' bytes on the device and on the host.");
}

}  // namespace

void bind_sharding(py::module_& module) {
  bind_rank_stats(module);
  bind_sharded_runtime(module);
  bind_sharded_param(module);
  bind_node(module);
}

}  // namespace twinmem::python

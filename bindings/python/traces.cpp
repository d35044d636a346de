#include <twinmem/placement/replay.h>
#include <twinmem/runtime/manager.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/tracer/trace_builder.h>
#include <twinmem/tracer/trace_file.h>

#include "bind.h"

namespace twinmem::python {
namespace {

using Ids = std::vector<TensorId>;

std::optional<std::int64_t> or_none(std::int64_t bytes) {
  return bytes == kNever ? std::nullopt : std::optional(bytes);
}

void bind_trace(py::module_& module) {
  py::class_<TracedTensor>(module, "TracedTensor")
      .def_readonly("name", &TracedTensor::name)
      .def_property_readonly("kind",
                             [](const TracedTensor& tensor) { return from_kind(tensor.kind); })
      .def_readonly("bytes", &TracedTensor::bytes)
      .def_readonly("members", &TracedTensor::members)
      .def_readonly("saves_seconds", &TracedTensor::saves_seconds);
  py::class_<TensorUse>(module, "TensorUse", "One entry of the compute list.")
      .def_readonly("id", &TensorUse::id)
      .def_property_readonly("access", [](const TensorUse& use) { return to_string(use.access); })
      .def_readonly("adjusts", &TensorUse::adjusts)
      .def_readonly("released_at", &TensorUse::released_at);
  py::class_<TensorFree>(module, "TensorFree")
      .def_readonly("id", &TensorFree::id)
      .def_readonly("index", &TensorFree::index);
  py::class_<TracedPass>(module, "TracedPass")
      .def_property_readonly("kind", [](const TracedPass& pass) { return to_string(pass.kind); })
      .def_readonly("module", &TracedPass::module)
      .def_readonly("start", &TracedPass::start);
  py::class_<TakenPass>(module, "TakenPass")
      .def_readonly("index", &TakenPass::pass)
      .def_readonly("size_class", &TakenPass::size_class);

  const auto limit = [](auto member) {
    return [member](const Trace& trace) { return or_none(trace.limits.*member); };
  };
  py::classh<Trace>(module, "Trace",
                    "What one iteration used, and when. Each read of a list makes a new one.")
      .def_static("load", &load_trace, "path"_a, WithoutGil())
      .def("save", &save_trace, "path"_a, WithoutGil())
      .def_readonly("tensors", &Trace::tensors)
      .def_readonly("uses", &Trace::uses)
      .def_readonly("frees", &Trace::frees)
      .def_readonly("passes", &Trace::passes)
      .def_readonly("recent", &Trace::recent)
      .def_readonly("non_model_bytes", &Trace::non_model_bytes)
      .def_readonly("period_seconds", &Trace::period_seconds)
      .def_property_readonly("timed",
                             [](const Trace& trace) { return !trace.period_seconds.empty(); })
      .def_readonly("recomputes", &Trace::recomputes)
      .def_readonly("fixed_bytes", &Trace::fixed_bytes)
      .def_readonly("h2d_bytes_per_second", &Trace::h2d_bytes_per_second)
      .def_readonly("d2h_bytes_per_second", &Trace::d2h_bytes_per_second)
      .def_property_readonly("device_bytes", limit(&TracedLimits::device_bytes))
      .def_property_readonly("memory_limit_bytes", limit(&TracedLimits::memory_limit_bytes))
      .def_property_readonly("model_data_limit_bytes", limit(&TracedLimits::model_data_limit_bytes))
      .def("__eq__", &Trace::operator==, py::is_operator())
      .def("__hash__", [](const Trace& trace) { return trace.uses.size(); })
      .def("__repr__", [](const Trace& trace) {
        return detail::text("Trace(", trace.tensors.size(), " tensors, ", trace.uses.size(),
                            " uses)");
      });

  py::class_<TraceBuilder>(module, "TraceBuilder",
                           "Makes the trace of an iteration that was never run.")
      .def(py::init<double, std::int64_t>(), "bytes_per_second"_a = 0, "fixed_bytes"_a = 0)
      .def(
          "add_tensor",
          [](TraceBuilder& builder, std::string name, std::int64_t bytes, py::handle kind) {
            return builder.add_tensor(std::move(name), bytes, to_kind(kind));
          },
          "name"_a, "bytes"_a, "kind"_a = "other")
      .def(
          "add_period",
          [](TraceBuilder& builder, Ids read, Ids write, Ids create, double seconds,
             std::int64_t non_model_bytes, std::int64_t hold) {
            builder.add_period({std::move(read), std::move(write), std::move(create), seconds,
                                non_model_bytes, hold});
          },
          py::kw_only(), "read"_a = Ids(), "write"_a = Ids(), "create"_a = Ids(), "seconds"_a = 0,
          "non_model_bytes"_a = 0, "hold"_a = 1)
      .def("add_kept_result", &TraceBuilder::add_kept_result, "name"_a, "bytes"_a,
           "saves_seconds"_a)
      .def("set_recomputes", &TraceBuilder::set_recomputes, "recomputes"_a)
      .def("free", &TraceBuilder::free, "id"_a)
      .def(
          "build",
          [](const TraceBuilder& builder, std::optional<std::int64_t> memory_limit_bytes,
             std::int64_t slack_bytes) {
            return builder.build({.memory_limit_bytes = memory_limit_bytes.value_or(kNever),
                                  .slack_bytes = slack_bytes});
          },
          "memory_limit_bytes"_a = py::none(), "slack_bytes"_a = 0);

  py::reinterpret_borrow<py::class_<Manager, std::shared_ptr<Manager>>>(module.attr("Manager"))
      .def_property_readonly("trace",
                             [](const Manager& manager) {
                               const ReleasedGil released;
                               return std::const_pointer_cast<Trace>(manager.trace());
                             })
      .def_property_readonly("policy_name", &Manager::policy_name)
      .def("save_trace", &Manager::save_trace, "path"_a, WithoutGil())
      .def("load_trace", &Manager::load_trace, "path"_a, WithoutGil());
}

py::dict by_kind(const std::array<std::int64_t, kTensorKindCount>& bytes) {
  py::dict named;
  for (std::size_t kind = 0; kind < kTensorKindCount; ++kind) {
    named[py::cast(to_string(static_cast<TensorKind>(kind)))] = bytes.at(kind);
  }
  return named;
}

py::dict to_dict(const Timeline& timeline) {
  const auto rows = [](const std::vector<Timeline::Span>& spans) {
    py::list list;
    for (const auto& [id, start, end] : spans) list.append(py::make_tuple(id, start, end));
    return list;
  };
  py::list periods;
  for (const auto& [start, end, model, non_model] : timeline.periods)
    periods.append(py::make_tuple(start, end, model, non_model));
  return py::dict("periods"_a = periods, "fetches"_a = rows(timeline.fetches),
                  "write_backs"_a = rows(timeline.write_backs), "stalls"_a = rows(timeline.stalls),
                  "residency"_a = rows(timeline.residency));
}

void bind_replay(py::module_& module) {
  py::class_<ReplayOptions>(module, "ReplayOptions")
      .def(py::init([](py::handle memory_limit, py::handle model_data_limit,
                       std::optional<double> bytes_per_second, bool timeline) {
        return ReplayOptions{to_size(memory_limit, "memory_limit"),
                             to_size(model_data_limit, "model_data_limit"), bytes_per_second,
                             timeline};
      }));
  module.def("replay", [](const std::shared_ptr<Trace>& trace, py::handle policy,
                          const ReplayOptions& options) {
    const PolicyChoice choice = to_policy(policy);
    const ReplayResult result = [&] {
      const ReleasedGil released;
      return replay(trace, choice, options);
    }();
    return py::dict(
        "steady"_a = result.steady, "h2d_bytes"_a = result.h2d_bytes,
        "d2h_bytes"_a = result.d2h_bytes, "move_volume"_a = result.move_volume,
        "h2d_bytes_by_kind"_a = by_kind(result.h2d_bytes_by_kind),
        "d2h_bytes_by_kind"_a = by_kind(result.d2h_bytes_by_kind), "evictions"_a = result.evictions,
        "peak_model_bytes"_a = result.peak_model_bytes,
        "peak_device_bytes"_a = result.peak_device_bytes, "stall_seconds"_a = result.stall_seconds,
        "step_seconds"_a = result.step_seconds, "timeline"_a = to_dict(result.timeline));
  });
  module.def("lower_bound_bytes", &lower_bound_bytes, WithoutGil());
  module.def("size_bytes",
             [](py::handle size, const char* what, std::optional<std::int64_t> whole_bytes) {
               const Size parsed = to_size(size, what).value();
               return parsed.is_fraction() && !whole_bytes
                          ? std::nullopt
                          : std::optional(parsed.bytes_of(whole_bytes.value_or(0)));
             });
}

py::dict flatten(const IterationStats& stats, const std::string& prefix) {
  const double stall_seconds = [&] {
    const ReleasedGil released;
    return stats.stall_seconds();
  }();
  py::dict flat;
  const auto put = [&](std::string_view name, auto value) {
    flat[py::str(detail::text(prefix, name))] = value;
  };
  put("iteration", stats.iteration);
  put("steady", stats.steady ? 1 : 0);
  put("h2d_bytes", stats.h2d_bytes);
  put("d2h_bytes", stats.d2h_bytes);
  put("move_volume", stats.move_volume);
  put("evictions", stats.evictions);
  put("stall_seconds", stall_seconds);
  put("peak_model_bytes", stats.peak_model_bytes);
  put("peak_device_bytes", stats.peak_device_bytes);
  put("peak_host_bytes", stats.peak_host_bytes);
  put("peak_activation_bytes", stats.peak_activation_bytes);
  put("kept_bytes", stats.kept_bytes);
  put("cpu_share", stats.cpu_share);
  put("disk_read_bytes", stats.disk_read_bytes);
  put("disk_written_bytes", stats.disk_written_bytes);
  put("peak_disk_bytes", stats.peak_disk_bytes);
  put("disk_busy_seconds", stats.disk_busy_seconds);
  put("disk_wait_seconds", stats.disk_wait_seconds);
  for (std::size_t kind = 0; kind < kTensorKindCount; ++kind) {
    const std::string_view name = to_string(static_cast<TensorKind>(kind));
    put(detail::text("h2d_bytes_by_kind/", name), stats.h2d_bytes_by_kind.at(kind));
    put(detail::text("d2h_bytes_by_kind/", name), stats.d2h_bytes_by_kind.at(kind));
  }
  return flat;
}

}  // namespace

void bind_traces(py::module_& module) {
  py::reinterpret_borrow<py::class_<IterationStats>>(module.attr("IterationStats"))
      .def("to_dict", &flatten, "prefix"_a = "",
           "The fields as a flat dict of numbers, for a logger.");
  bind_trace(module);
  bind_replay(module);
}

}  // namespace twinmem::python

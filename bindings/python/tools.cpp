#include <twinmem/placement/detail/keeping.h>
#include <twinmem/runtime/detail/measuring/disk_probe.h>
#include <twinmem/runtime/detail/measuring/link_probe.h>
#include <twinmem/stateful_tensor/detail/cuda/slack.h>
#include <twinmem/stateful_tensor/detail/host/arena_forecast.h>
#include <twinmem/tracer/trace.h>

#include "bind.h"

namespace twinmem::python {

void bind_tools(py::module_& module) {
  module.def("first_slack_bytes", &detail::first_slack_bytes, "usable_bytes"_a);
  using Result = std::tuple<double, double, std::int64_t, std::int64_t>;
  module.def(
      "choose_kept",
      [](const std::vector<Result>& results, std::int64_t spare_device_bytes,
         std::int64_t host_bytes, double link_bytes_per_second) {
        std::vector<detail::Keepable> figures;
        figures.reserve(results.size());
        for (const auto& [seconds, flops, bytes, held] : results)
          figures.push_back({seconds, flops, bytes, held});
        return detail::choose_kept(figures,
                                   {spare_device_bytes, host_bytes, link_bytes_per_second});
      },
      "results"_a, "spare_device_bytes"_a, "host_bytes"_a, "link_bytes_per_second"_a);
  py::class_<detail::ArenaForecast>(module, "ArenaForecast")
      .def(py::init<>())
      .def("take", &detail::ArenaForecast::take, "holder"_a, "bytes"_a, "loose"_a)
      .def("give_back", &detail::ArenaForecast::give_back, "holder"_a)
      .def_property_readonly("peak_mapped_bytes", &detail::ArenaForecast::peak_mapped_bytes)
      .def_static("room_bytes", &detail::ArenaForecast::room_bytes);
  module.def(
      "without_times",
      [](Trace trace) {
        trace.period_seconds.clear();
        return trace;
      },
      "trace"_a);
  module.def("describe_machine", [] {
    const detail::Machine machine = detail::describe_machine();
    return py::dict("physical_host_bytes"_a = machine.physical_host_bytes,
                    "available_host_bytes"_a = machine.available_host_bytes,
                    "usable_cores"_a = machine.usable_cores, "gpu_count"_a = machine.gpu_count);
  });
  module.def("measure_disk", [](const std::filesystem::path& folder, std::int64_t bytes) {
    const detail::DiskRates rates = detail::measure_disk(folder, bytes);
    return py::dict("free_bytes"_a = rates.free_bytes, "direct"_a = rates.direct,
                    "in_ram"_a = rates.in_ram,
                    "read_bytes_per_second"_a = rates.read_bytes_per_second,
                    "write_bytes_per_second"_a = rates.write_bytes_per_second);
  });
  module.def("measure_link", [](const Device& device, std::int64_t bytes) {
    const detail::LinkRates rates = detail::measure_link(device, bytes);
    return py::dict("pinned"_a = rates.pinned,
                    "pin_bytes_per_second"_a = rates.pin_bytes_per_second,
                    "h2d_bytes_per_second"_a = rates.h2d_bytes_per_second,
                    "d2h_bytes_per_second"_a = rates.d2h_bytes_per_second,
                    "both_bytes_per_second"_a = rates.both_bytes_per_second);
  });
}

}  // namespace twinmem::python

#include <pybind11/functional.h>

#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_threads.h>
#include <twinmem/runtime/runtime.h>

#include "torch_casts.h"

namespace twinmem::python {
namespace {

using optim::Adam;
using Maybe = std::optional<at::Tensor>;
/// The parameters, lr, betas, eps, weight_decay, decoupled_weight_decay and maximize.
using Group = std::tuple<std::vector<at::Tensor>, double, std::pair<double, double>, double, double,
                         bool, bool>;

std::vector<optim::ParamGroup> to_groups(const std::vector<Group>& groups) {
  std::vector<optim::ParamGroup> converted;
  converted.reserve(groups.size());
  for (const auto& [params, lr, betas, eps, decay, decoupled, maximize] : groups) {
    converted.push_back({params, lr, betas, eps, decay, decoupled, maximize});
  }
  return converted;
}

Maybe maybe(const at::Tensor& tensor) {
  return tensor.defined() ? Maybe(tensor) : std::nullopt;
}

}  // namespace

void bind_optim(py::module_& module) {
  py::class_<Adam>(module, "Adam")
      .def(py::init([](const std::vector<Group>& groups, std::optional<double> max_grad_norm,
                       double loss_scale, std::int64_t growth_interval,
                       c10::ScalarType moments_dtype, bool accumulate_in_fp32,
                       std::optional<double> cpu_share, std::uint32_t seed) {
        return std::make_unique<Adam>(
            to_groups(groups),
            optim::AdamOptions{max_grad_norm, loss_scale, growth_interval, moments_dtype,
                               accumulate_in_fp32, cpu_share, seed});
      }))
      .def("add",
           [](Adam& adam, const std::vector<at::Tensor>& weights) { adam.core().add(weights); })
      .def("attach", [](Adam& adam, Runtime& runtime) { adam.core().attach(runtime.core()); })
      .def("set_sum_over_ranks",
           [](Adam& adam, std::optional<std::function<void(at::Tensor&)>> sum) {
             adam.core().set_sum_over_ranks(std::move(sum).value_or(nullptr));
           })
      .def("step",
           [](Adam& adam, const std::vector<Group>& groups, const Maybe& gradient_scale) {
             adam.param_groups() = to_groups(groups);
             const py::gil_scoped_release released;
             adam.step(gradient_scale.value_or(at::Tensor()));
           })
      .def("flush", &Adam::flush, WithoutGil())
      .def("scale_loss", &Adam::scale_loss)
      .def_property_readonly("last_grad_norm",
                             [](const Adam& adam) { return maybe(adam.last_grad_norm()); })
      .def_property_readonly("cpu_share", &Adam::cpu_share)
      .def_property_readonly("tuning", [](const Adam& adam) { return adam.core().tuning(); })
      .def(
          "state",
          [](Adam& adam, const at::Tensor& weight) {
            const optim::AdamState state = adam.state(weight);
            return std::tuple(state.step, maybe(state.exp_avg), maybe(state.exp_avg_sq),
                              maybe(state.extra));
          },
          WithoutGil())
      .def(
          "make_state",
          [](Adam& adam, const at::Tensor& weight) { adam.core().make_state(weight); },
          WithoutGil())
      .def(
          "load_state",
          [](Adam& adam, const at::Tensor& weight, std::int64_t step, const Maybe& exp_avg,
             const Maybe& exp_avg_sq, const Maybe& extra) {
            adam.load_state(
                weight, {step, exp_avg.value_or(at::Tensor()), exp_avg_sq.value_or(at::Tensor()),
                         extra.value_or(at::Tensor())});
          },
          WithoutGil())
      .def(
          "progress",
          [](const Adam& adam) {
            const optim::AdamProgress progress = adam.progress();
            return std::tuple(progress.loss_scale, progress.finite_steps, progress.skipped_steps);
          },
          WithoutGil())
      .def(
          "load_progress",
          [](Adam& adam, double loss_scale, std::int64_t finite_steps, std::int64_t skipped_steps) {
            adam.load_progress({loss_scale, finite_steps, skipped_steps});
          },
          WithoutGil());

  module.def("simd_level", &detail::simd_level);
  module.def("limit_simd", &detail::limit_simd, "level"_a);
  module.def("cpu_thread_count", &detail::cpu_thread_count);
  module.def("measure_cpu_update_rate", &detail::measure_cpu_update_rate, "count"_a = 32 << 20,
             WithoutGil());
}

}  // namespace twinmem::python

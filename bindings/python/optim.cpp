#include <twinmem/runtime/detail/checkpoint/entries.h>
#include <twinmem/runtime/detail/optim/advice.h>
#include <twinmem/runtime/detail/optim/deferred_updates.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/runtime/detail/optim/kernels/cpu_loops.h>
#include <twinmem/runtime/detail/optim/rules/adam.h>

#include "callbacks.h"
#include "torch_casts.h"

namespace twinmem::python {
namespace {

using detail::CpuShareBalance;
using detail::DeferredUpdates;
using detail::StatePart;
using detail::UpdateRule;
using Maybe = std::optional<at::Tensor>;
using Groups = std::vector<std::pair<std::vector<at::Tensor>, std::shared_ptr<UpdateRule>>>;

std::vector<detail::UpdateGroup> to_groups(const Groups& groups) {
  std::vector<detail::UpdateGroup> converted;
  converted.reserve(groups.size());
  for (const auto& [weights, rule] : groups) converted.push_back({weights, rule});
  return converted;
}

void bind_rules(py::module_& module) {
  py::class_<StatePart>(module, "StatePart")
      .def_readonly("key", &StatePart::key)
      .def_readonly("elements_per_item", &StatePart::elements_per_item)
      .def_property_readonly("is_moment", &StatePart::is_moment)
      .def("bytes", &StatePart::bytes, "elements"_a)
      .def("shape", [](const StatePart& part, const std::vector<std::int64_t>& weight_shape) {
        return detail::shape_of(part, weight_shape);
      });

  py::class_<UpdateRule, std::shared_ptr<UpdateRule>>(module, "UpdateRule")
      .def("parts",
           [](const UpdateRule& rule, c10::ScalarType weight_type) {
             const detail::StateParts parts = rule.parts(weight_type);
             return std::vector(parts.begin(), parts.end());
           })
      .def("forms",
           [](const UpdateRule& rule, c10::ScalarType weight_type) {
             std::vector<std::vector<StatePart>> forms;
             for (const auto& form : rule.forms(weight_type))
               forms.emplace_back(form.begin(), form.end());
             return forms;
           })
      .def("for_elements",
           [](const std::shared_ptr<UpdateRule>& rule, std::int64_t elements) {
             return std::const_pointer_cast<UpdateRule>(detail::rule_for(rule, elements, true));
           })
      .def("state_bytes", &UpdateRule::state_bytes)
      .def("link_bytes_saved", &detail::link_bytes_saved);

  module.def(
      "adam_rule",
      [](double lr, std::pair<double, double> betas, double eps, double weight_decay,
         bool decoupled, bool maximize, std::optional<c10::ScalarType> moments_dtype) {
        const detail::AdamSettings settings{lr,           betas.first, betas.second, eps,
                                            weight_decay, decoupled,   maximize};
        return moments_dtype ? detail::make_adam_rule(settings, *moments_dtype)
                             : detail::make_adam8bit_rule(settings);
      },
      "lr"_a, "betas"_a, "eps"_a, "weight_decay"_a, "decoupled"_a, "maximize"_a, "moments_dtype"_a,
      "With no `moments_dtype`, the state has 8 bits.");
  module.def("advise_8bit_state", [](Runtime& runtime, const std::vector<at::Tensor>& weights,
                                     std::int64_t state_bytes) {
    detail::advise_8bit_state(runtime.core(), weights, state_bytes);
  });
}

void bind_deferred_updates(py::module_& module) {
  py::class_<DeferredUpdates, std::shared_ptr<DeferredUpdates>>(module, "DeferredUpdates")
      .def(py::init([](std::optional<double> max_grad_norm, double loss_scale,
                       std::int64_t growth_interval, bool accumulate_in_fp32,
                       std::optional<double> cpu_share, std::uint32_t seed) {
        const auto made = DeferredUpdates::create(
            {max_grad_norm, loss_scale, growth_interval, accumulate_in_fp32, cpu_share, seed});
        // Python's reference is the owner's, so dropping it runs what is still pending.
        return std::shared_ptr<DeferredUpdates>(made.get(), [owned = made](auto* /*same*/) mutable {
          std::exchange(owned, nullptr)->settle_when_idle();
        });
      }))
      .def("add", [](DeferredUpdates& self, const Groups& groups) { self.add(to_groups(groups)); })
      .def(
          "set_local_shard",
          [](DeferredUpdates& self, const at::Tensor& weight, std::vector<std::int64_t> whole_shape,
             std::int64_t begin, std::int64_t granule, int replicas, int aliases) {
            self.set_local_shard(weight,
                                 {{std::move(whole_shape), begin, begin + weight.numel(), granule},
                                  replicas,
                                  aliases});
          },
          "weight"_a, "whole_shape"_a, "begin"_a, "granule"_a, "replicas"_a, "aliases"_a)
      .def("set_sum_over_ranks",
           [](DeferredUpdates& self, py::object sum) {
             self.set_sum_over_ranks([sum = held_by_cpp(std::move(sum))](at::Tensor& values) {
               const py::gil_scoped_acquire gil;
               (*sum)(values);
             });
           })
      .def("has", &DeferredUpdates::has)
      .def("attach", [](DeferredUpdates& self, Runtime& runtime) { self.attach(runtime.core()); })
      .def(
          "step",
          [](DeferredUpdates& self, const Groups& groups, const Maybe& gradient_scale) {
            self.step(to_groups(groups), gradient_scale.value_or(at::Tensor()));
          },
          WithoutGil())
      .def("flush", &DeferredUpdates::settle, WithoutGil())
      .def("scale_loss", &DeferredUpdates::scale_loss)
      .def_property_readonly("last_grad_norm",
                             [](const DeferredUpdates& self) {
                               const at::Tensor norm = self.last_norm();
                               return norm.defined() ? Maybe(norm) : std::nullopt;
                             })
      .def_property_readonly("cpu_share", &DeferredUpdates::cpu_share)
      .def_property_readonly("tuning", &DeferredUpdates::tuning)
      .def(
          "state",
          [](DeferredUpdates& self, const at::Tensor& weight) {
            const detail::WeightState state = self.state(weight);
            return std::pair(state.step, to_pairs(state.parts));
          },
          WithoutGil())
      .def("check_state",
           [](DeferredUpdates& self, const at::Tensor& weight, const Named& parts) {
             self.check_state(weight, {0, to_named(parts)});
           })
      .def(
          "load_state",
          [](DeferredUpdates& self, const at::Tensor& weight, std::int64_t step, const Named& parts,
             bool saved) {
            using Source = DeferredUpdates::Source;
            self.load_state(weight, {step, to_named(parts)}, saved ? Source::Saved : Source::Shown);
          },
          WithoutGil())
      .def(
          "keep_masters", [](DeferredUpdates& self) { return Token{self.keep_masters()}; },
          WithoutGil())
      .def("accept_weight", &DeferredUpdates::accept_weight, WithoutGil())
      .def("reconcile", &DeferredUpdates::reconcile, WithoutGil())
      .def("progress_json", &detail::progress_to_json, WithoutGil())
      .def(
          "load_progress_json",
          [](DeferredUpdates& self, const std::string& json) {
            self.load_progress(detail::progress_from_json(self, json));
          },
          WithoutGil());
}

/// The rules that `plan` and `doctor` share with the optimizer.
void bind_cpu_share(py::module_& module) {
  py::class_<CpuShareBalance>(module, "CpuShareBalance")
      .def(py::init<>())
      .def_property_readonly("share", &CpuShareBalance::share)
      .def_property_readonly("settled", &CpuShareBalance::settled)
      .def("link_bytes_saved", &CpuShareBalance::link_bytes_saved)
      .def(
          "guess",
          [](CpuShareBalance& balance, double busy_link, double link, double cpu) {
            balance.guess(
                {.busy_link_seconds = busy_link, .link_seconds = link, .cpu_seconds = cpu});
          },
          "busy_link_seconds"_a, "link_seconds"_a, "cpu_seconds"_a)
      .def(
          "record",
          [](CpuShareBalance& balance, double step, double updates, double stall, double busy_link,
             double link,
             double cpu) { balance.record({step, updates, stall, busy_link, link, cpu}); },
          "step_seconds"_a, "update_seconds"_a, "stall_seconds"_a, "busy_link_seconds"_a,
          "link_seconds"_a, "cpu_seconds"_a);
  module.def("choose_for_cpu",
             [](const std::vector<std::int64_t>& elements, double cpu_share, bool tuned) {
               return detail::choose_for_cpu(elements, cpu_share, tuned);
             });
  module.attr("STAGED_ELEMENTS") = detail::kSlicesAtOnce * detail::kMostSliceElements;
  module.def("simd_level", &detail::simd_level);
  module.def("limit_simd", &detail::limit_simd, "level"_a);
  module.def("cpu_thread_count", &detail::cpu_thread_count);
  module.def("measure_cpu_update_rate", &detail::measure_cpu_update_rate, "rule"_a,
             "count"_a = 32 << 20, WithoutGil());
}

}  // namespace

void bind_optim(py::module_& module) {
  bind_rules(module);
  bind_deferred_updates(module);
  bind_cpu_share(module);
}

}  // namespace twinmem::python

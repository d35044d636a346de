#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include <twinmem/runtime/detail/optim/kernels/step_math.h>

namespace twinmem::detail {

/// What the kernels of a step tell each other: the verdict, and each parameter's step count and
/// squared gradient norm. It stays on the parameters' device, and only `read` and `step` wait for
/// it.
class StepControl {
 public:
  explicit StepControl(double loss_scale);

  /// Moves to `device` and makes room for `count` parameters.
  void fit(c10::Device device, std::int64_t count);
  [[nodiscard]] c10::Device device() const { return decided_.device(); }

  /// The verdict, followed by the step counts: all that an update reads.
  [[nodiscard]] const at::Tensor& decided() const { return decided_; }
  /// Points `job` at the verdict and at the step count of parameter `index` in a copy of `decided`.
  static void aim(UpdateJob& job, const void* decided, std::int64_t index);
  void measure(std::int64_t index, const void* gradient, std::int64_t count, Format format) const;
  void unmeasure(std::int64_t index) const;
  /// Returns the joint squared norm, which may be changed before `judge`.
  [[nodiscard]] at::Tensor add_up() const;
  /// The same with each parameter's squared norm times its entry in `factors`.
  [[nodiscard]] at::Tensor add_up(const at::Tensor& factors) const;
  /// Returns the norm.
  [[nodiscard]] at::Tensor judge(double max_norm, std::int64_t growth_interval,
                                 const at::Tensor& outer_scale) const;
  [[nodiscard]] at::Tensor loss_scale() const;

  [[nodiscard]] Verdict read() const;
  void write(Verdict verdict) const;
  [[nodiscard]] std::int64_t step(std::int64_t index) const;
  void set_step(std::int64_t index, std::int64_t step) const;

 private:
  [[nodiscard]] at::Tensor field(std::size_t offset, c10::ScalarType type) const;
  [[nodiscard]] Judgement judgement() const;

  std::int64_t count_ = 0;
  at::Tensor decided_;
  /// The norm kernel's scratch, followed by the squared norms.
  at::Tensor norms_;
};

}  // namespace twinmem::detail

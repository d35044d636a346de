#include <cstddef>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/runtime/detail/optim/step_control.h>

namespace twinmem::detail {
namespace {

constexpr Kernel<NormJob> kNorm{&norm_on_cpu, TWINMEM_IF_CUDA(&norm_on_cuda)};
constexpr Kernel<Judgement> kAddUp{&add_up_on_cpu, TWINMEM_IF_CUDA(&add_up_on_cuda)};
constexpr Kernel<Judgement> kJudge{&judge_on_cpu, TWINMEM_IF_CUDA(&judge_on_cuda)};

constexpr auto kVerdictBytes = static_cast<std::int64_t>(sizeof(Verdict));
constexpr std::int64_t kScratch = NormJob::kScratchCount;

std::int64_t step_offset(std::int64_t index) {
  return kVerdictBytes + index * static_cast<std::int64_t>(sizeof(std::int64_t));
}

}  // namespace

StepControl::StepControl(double loss_scale)
    : decided_(at::zeros({kVerdictBytes}, at::kByte)), norms_(at::zeros({kScratch}, at::kDouble)) {
  write({.loss_scale = static_cast<float>(loss_scale)});
}

void StepControl::fit(c10::Device target, std::int64_t count) {
  if (target == device() && count <= count_) return;
  count = std::max(count, count_);
  const at::Tensor decided = at::zeros({step_offset(count)}, decided_.options().device(target));
  const at::Tensor norms =
      at::full({kScratch + count}, kNoGradient, norms_.options().device(target));
  decided.narrow(0, 0, decided_.numel()).copy_(decided_);
  norms.narrow(0, 0, norms_.numel()).copy_(norms_);
  decided_ = decided;
  norms_ = norms;
  count_ = count;
}

void StepControl::aim(UpdateJob& job, const void* decided, std::int64_t index) {
  job.verdict = static_cast<const Verdict*>(decided);
  job.step = reinterpret_cast<const std::int64_t*>(job.verdict + 1) + index;
}

at::Tensor StepControl::field(std::size_t offset, c10::ScalarType type) const {
  const auto bytes = static_cast<std::int64_t>(c10::elementSize(type));
  return decided_.narrow(0, static_cast<std::int64_t>(offset), bytes).view(type).select(0, 0);
}

void StepControl::measure(std::int64_t index, const void* gradient, std::int64_t count,
                          Format format) const {
  const c10::DeviceGuard guard(device());
  auto* scratch = static_cast<double*>(norms_.data_ptr());
  kNorm(device().type(), {gradient, count, format, scratch, scratch + kScratch + index});
}

void StepControl::unmeasure(std::int64_t index) const {
  norms_.select(0, kScratch + index).fill_(kNoGradient);
}

Judgement StepControl::judgement() const {
  auto* verdict = static_cast<Verdict*>(decided_.data_ptr());
  return {.verdict = verdict,
          .squared_norms = static_cast<double*>(norms_.data_ptr()) + kScratch,
          .steps = reinterpret_cast<std::int64_t*>(verdict + 1),
          .count = count_};
}

at::Tensor StepControl::add_up() const {
  const c10::DeviceGuard guard(device());
  kAddUp(device().type(), judgement());
  return field(offsetof(Verdict, squared_norm), at::kDouble).unsqueeze(0);
}

at::Tensor StepControl::add_up(const at::Tensor& factors) const {
  const at::Tensor total = add_up();
  // Clamping drops the marks for no gradient, and keeps a NaN.
  return total.copy_(norms_.narrow(0, kScratch, factors.numel()).clamp_min(0).mul_(factors).sum());
}

at::Tensor StepControl::judge(double max_norm, std::int64_t growth_interval,
                              const at::Tensor& outer_scale) const {
  const c10::DeviceGuard guard(device());
  // All that can run out of memory comes before the step is counted.
  at::Tensor norm = at::zeros({}, decided_.options().dtype(at::kFloat));
  const at::Tensor scale =
      outer_scale.defined() ? outer_scale.to(device(), at::kFloat) : at::Tensor();
  Judgement job = judgement();
  job.max_norm = max_norm;
  job.growth_interval = growth_interval;
  if (scale.defined()) job.outer_scale = static_cast<const float*>(scale.const_data_ptr());
  kJudge(device().type(), job);
  return norm.copy_(field(offsetof(Verdict, norm), at::kFloat));
}

at::Tensor StepControl::loss_scale() const {
  return field(offsetof(Verdict, loss_scale), at::kFloat).clone();
}

Verdict StepControl::read() const {
  Verdict verdict;
  at::from_blob(&verdict, {kVerdictBytes}, at::kByte).copy_(decided_.narrow(0, 0, kVerdictBytes));
  return verdict;
}

void StepControl::write(Verdict verdict) const {
  decided_.narrow(0, 0, kVerdictBytes).copy_(at::from_blob(&verdict, {kVerdictBytes}, at::kByte));
}

std::int64_t StepControl::step(std::int64_t index) const {
  return index < count_ ? field(step_offset(index), at::kLong).item().toLong() : 0;
}

void StepControl::set_step(std::int64_t index, std::int64_t step) const {
  field(step_offset(index), at::kLong).fill_(step);
}

}  // namespace twinmem::detail

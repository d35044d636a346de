#include <algorithm>
#include <cmath>

#include <twinmem/tracer/detail/size_classes.h>

namespace twinmem::detail {
namespace {

/// The memory of each class's largest batch, as a share of the traced batch's.
constexpr std::array<double, kSizeClassCount> kShares = {1, 0.75, 0.5, 0.25, 0.0625};
/// A probe takes this part of the batch's peak, and a batch that matters this part of all memory.
constexpr std::int64_t kNoticeableDivisor = 32;
/// The copies start again when the peak or a limit has changed by this part.
constexpr std::int64_t kOutdatedDivisor = 8;

std::int64_t share_of(std::int64_t bytes, std::int32_t size_class) {
  return std::llround(std::ceil(static_cast<double>(bytes) * kShares.at(size_class)));
}

bool depends_on_batch(const TracedPass& pass) {
  return pass.kind == PassKind::Inference || pass.kind == PassKind::Training;
}

bool differ(std::int64_t a, std::int64_t b) {
  return std::abs(a - b) > std::min(a, b) / kOutdatedDivisor;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> uses_of_pass(const Trace& trace, std::size_t pass) {
  return {pass == 0 ? 0 : trace.passes[pass].start,
          pass + 1 < trace.passes.size() ? trace.passes[pass + 1].start : std::ssize(trace.uses)};
}

Trace scaled_to(const Trace& trace, std::int32_t size_class) {
  Trace scaled = trace;
  if (size_class == 0) return scaled;
  // What even the emptiest period holds does not depend on the batch.
  const std::int64_t floor_bytes = std::ranges::min(trace.non_model_bytes);
  for (std::size_t pass = 0; pass < trace.passes.size(); ++pass) {
    if (!depends_on_batch(trace.passes[pass])) continue;
    for (auto [i, end] = uses_of_pass(trace, pass); i < end; ++i) {
      std::int64_t& bytes = scaled.non_model_bytes[i];
      bytes = floor_bytes + share_of(bytes - floor_bytes, size_class);
    }
  }
  for (TracedTensor& tensor : scaled.tensors) {
    if (tensor.kind == TensorKind::Activation) tensor.bytes = share_of(tensor.bytes, size_class);
  }
  return scaled;
}

void amend(std::shared_ptr<const Trace>& trace, const ChangeTrace& change) {
  auto amended = std::make_shared<Trace>(*trace);
  change(*amended);
  trace = std::move(amended);
}

SizeClasses::SizeClasses(const Trace& trace, const RoomLimits& limits)
    : limits_(limits),
      floor_bytes_(std::ranges::min(trace.non_model_bytes)),
      peak_bytes_(std::ranges::max(trace.non_model_bytes)) {
  std::int64_t model_bytes = trace.fixed_bytes;
  std::int64_t batch_bytes = peak_bytes_ - floor_bytes_;
  for (const TracedTensor& tensor : trace.tensors) {
    (tensor.kind == TensorKind::Activation ? batch_bytes : model_bytes) += tensor.bytes;
  }
  const std::int64_t wanted_bytes =
      std::min(model_bytes, limits.model_data_bytes) + floor_bytes_ + batch_bytes;
  if (wanted_bytes <= limits.all_bytes || batch_bytes < limits.all_bytes / kNoticeableDivisor) {
    return;
  }
  const std::int64_t noticeable = floor_bytes_ + (peak_bytes_ - floor_bytes_) / kNoticeableDivisor;
  probes_.resize(trace.passes.size(), kNever);
  for (std::size_t pass = 0; pass < probes_.size(); ++pass) {
    if (!depends_on_batch(trace.passes[pass])) continue;
    for (auto [i, end] = uses_of_pass(trace, pass); i < end && probes_[pass] == kNever; ++i) {
      if (trace.uses[i].adjusts && trace.non_model_bytes[i] > noticeable) probes_[pass] = i;
    }
  }
}

bool SizeClasses::outdated(const Trace& trace, const RoomLimits& limits) const {
  return peak_bytes_ < 0 || limits.model_data_bytes != limits_.model_data_bytes ||
         differ(limits.all_bytes, limits_.all_bytes) ||
         differ(std::ranges::max(trace.non_model_bytes), peak_bytes_);
}

std::int64_t SizeClasses::probe_of(std::size_t pass) const {
  return pass < probes_.size() ? probes_[pass] : kNever;
}

/// Until its probe has been read, which takes one more period, a pass may be of any size.
std::shared_ptr<const Trace> SizeClasses::make_copy(const Trace& trace,
                                                    std::int32_t size_class) const {
  auto copy = std::make_shared<Trace>(scaled_to(trace, size_class));
  for (std::size_t pass = 0; pass < probes_.size(); ++pass) {
    for (auto [i, end] = uses_of_pass(trace, pass); i < end; ++i) {
      copy->non_model_bytes[i] = trace.non_model_bytes[i];
      if (i > probes_[pass] && trace.uses[i].adjusts) break;
    }
  }
  return copy;
}

std::int32_t SizeClasses::classify(const Trace& trace, std::int64_t index,
                                   std::int64_t non_model_bytes) {
  for (std::int32_t size_class = kSizeClassCount - 1; size_class > 0; --size_class) {
    const std::int64_t most = share_of(trace.non_model_bytes[index] - floor_bytes_, size_class);
    if (non_model_bytes - floor_bytes_ > most) continue;
    auto& copy = copies_.at(size_class);
    if (!copy) copy = make_copy(trace, size_class);
    return size_class;
  }
  return 0;
}

void SizeClasses::amend_copy(std::int32_t size_class, const ChangeTrace& change) {
  if (auto& copy = copies_.at(size_class)) amend(copy, change);
}

}  // namespace twinmem::detail

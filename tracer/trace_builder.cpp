#include <algorithm>
#include <utility>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/tracer/trace_builder.h>
#include <twinmem/tracer/trace_file.h>

namespace twinmem {

using detail::fail;

TraceBuilder::TraceBuilder(double bytes_per_second, std::int64_t fixed_bytes)
    : trace_{.fixed_bytes = fixed_bytes,
             .h2d_bytes_per_second = bytes_per_second,
             .d2h_bytes_per_second = bytes_per_second} {}

TensorId TraceBuilder::add_tensor(std::string name, std::int64_t bytes, TensorKind kind) {
  if (bytes < 1)
    fail<InvalidArgumentError>("the tensor ", name, " needs at least 1 byte, not ", bytes);
  trace_.tensors.push_back({std::move(name), kind, bytes});
  return static_cast<TensorId>(trace_.tensors.size() - 1);
}

void TraceBuilder::check_id(TensorId id) const {
  if (id < 0 || id >= std::ssize(trace_.tensors))
    fail<InvalidArgumentError>("no tensor has the id ", id);
}

TensorId TraceBuilder::add_kept_result(std::string name, std::int64_t bytes, double saves_seconds) {
  const TensorId id = add_tensor(std::move(name), bytes, TensorKind::Activation);
  trace_.tensors[id].saves_seconds = saves_seconds;
  trace_.recomputes = true;
  return id;
}

void TraceBuilder::add_period(const TracePeriod& period) {
  const auto lists = {std::pair(&period.read, Access::Read),
                      std::pair(&period.write, Access::Write),
                      std::pair(&period.create, Access::Create)};
  for (const auto& [ids, access] : lists) {
    for (const TensorId id : *ids) check_id(id);
  }
  if (period.read.empty() && period.write.empty() && period.create.empty()) {
    fail<InvalidArgumentError>("a period needs at least one tensor");
  }
  if (period.hold < 1) fail<InvalidArgumentError>("hold must be at least 1, not ", period.hold);
  const std::int64_t number = std::ssize(period_starts_);
  period_starts_.push_back(std::ssize(trace_.uses));
  for (const auto& [ids, access] : lists) {
    for (const TensorId id : *ids) {
      trace_.uses.push_back({.id = id,
                             .access = access,
                             .released_at = number + std::min(period.hold, kNever - number)});
    }
  }
  trace_.uses.back().adjusts = true;
  trace_.non_model_bytes.resize(trace_.uses.size(), period.non_model_bytes);
  trace_.period_seconds.resize(trace_.uses.size());
  trace_.period_seconds.back() = period.seconds;
}

void TraceBuilder::free(TensorId id) {
  check_id(id);
  trace_.frees.push_back({id, std::ssize(trace_.uses)});
}

Trace TraceBuilder::build(const TracedLimits& limits) const {
  Trace trace = trace_;
  trace.limits = limits;
  for (TensorUse& use : trace.uses) {
    use.released_at = use.released_at < std::ssize(period_starts_) ? period_starts_[use.released_at]
                                                                   : std::ssize(trace.uses);
  }
  check_trace(trace);
  return trace;
}

}  // namespace twinmem

#include <functional>
#include <utility>

#include <twinmem/tracer/detail/foresight.h>

namespace twinmem::detail {
namespace {

std::size_t key_of(PassKind kind, std::string_view module) {
  return std::hash<std::string_view>()(module) + static_cast<std::size_t>(kind);
}

}  // namespace

bool Foresight::note_call(PassKind kind, std::string_view module) {
  if (!by_passes_) return false;
  const std::size_t key = key_of(kind, module);
  if (std::exchange(kind_, kind) == kind && called_.insert(key).second) return false;
  called_ = {key};
  return true;
}

void Foresight::begin_pass(PassKind kind, std::string_view module) {
  const bool comes_again = !begun_.insert(key_of(kind, module)).second;
  records_pass_ = !iteration_.begin_pass(kind, module, limits_) && comes_again;
  pass_guides_ = records_pass_ && pass_.begin_pass(kind, module, limits_);
  if (pass_guides_) ++guided_passes_;
}

Outcome Foresight::end_pass(const ComputeList::Describe& describe) {
  return std::exchange(records_pass_, false) ? pass_.end_iteration(describe) : Outcome::PassedOver;
}

Outcome Foresight::end_iteration(const ComputeList::Describe& describe) {
  pass_guides_ = false;
  begun_.clear();
  kind_.reset();
  guided_passes_ = 0;
  return iteration_.end_iteration(describe);
}

Foresight::Handle Foresight::begin_use(TensorId id, Access access) {
  if (!kind_ && note_call(PassKind::Outside, "")) begin_pass(PassKind::Outside, "");
  return {iteration_.begin_use(id, access),
          records_pass_ ? pass_.begin_use(id, access) : ComputeList::kUnrecorded};
}

void Foresight::mark_written(Handle handle) {
  iteration_.mark_written(handle.iteration);
  pass_.mark_written(handle.pass);
}

void Foresight::end_use(Handle handle) {
  iteration_.end_use(handle.iteration);
  pass_.end_use(handle.pass);
}

void Foresight::record_free(TensorId id) {
  iteration_.record_free(id);
  if (records_pass_) pass_.record_free(id);
}

Foresight::NewPeriod Foresight::record_adjustment() {
  return {iteration_.record_adjustment(), pass_.record_adjustment()};
}

void Foresight::record_non_model(std::int64_t bytes) {
  iteration_.record_non_model(bytes);
  if (records_pass_) pass_.record_non_model(bytes);
}

void Foresight::invalidate() {
  iteration_.invalidate();
  pass_.invalidate();
}

}  // namespace twinmem::detail

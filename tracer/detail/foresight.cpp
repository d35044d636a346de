#include <functional>
#include <utility>

#include <twinmem/tracer/detail/foresight.h>

namespace twinmem::detail {

std::optional<PassKey> Foresight::note_call(PassKind kind, std::string_view module) {
  if (!by_passes_) return std::nullopt;
  const PassKey key = std::hash<std::string_view>()(module) + static_cast<PassKey>(kind);
  if (std::exchange(kind_, kind) == kind && called_.insert(key).second) return std::nullopt;
  called_ = {key};
  return key;
}

void Foresight::choose_guide(bool pass_guides) {
  if (pass_guides == pass_guides_) return;
  const std::int64_t before = jumps();
  pass_guides_ = pass_guides;
  earlier_jumps_ += before + 1 - jumps();
}

void Foresight::begin_pass(PassKey key) {
  const bool comes_again = !begun_.insert(key).second;
  records_pass_ = !iteration_.begin_pass(key) && comes_again;
  choose_guide(records_pass_ && pass_.begin_pass(key));
  if (pass_guides_) ++guided_passes_;
}

Outcome Foresight::end_pass(const ComputeList::Describe& describe) {
  return std::exchange(records_pass_, false) ? pass_.end_iteration(describe) : Outcome::PassedOver;
}

Outcome Foresight::end_iteration(const ComputeList::Describe& describe) {
  choose_guide(false);
  begun_.clear();
  kind_.reset();
  guided_passes_ = 0;
  return iteration_.end_iteration(describe);
}

Foresight::Handle Foresight::begin_use(TensorId id, Access access) {
  if (!kind_) {
    if (const auto key = note_call(PassKind::Outside, "")) begin_pass(*key);
  }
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

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <twinmem/tracer/detail/size_classes.h>

namespace twinmem::detail {

/// Whether two passes do the same kind of work. See Note [Passes].
[[nodiscard]] inline bool alike(const TracedPass& a, const TracedPass& b) {
  return a.kind == b.kind && a.module == b.module;
}

/// A trace, with what it takes to find a place in it.
class KnownTrace {
 public:
  KnownTrace() = default;
  KnownTrace(std::shared_ptr<const Trace> traced, std::int64_t number);

  /// The indices at which `id` is used, in rising order.
  [[nodiscard]] std::span<const std::int64_t> indices_of(TensorId id) const;
  /// Empty if the passes are not known.
  [[nodiscard]] std::span<const TracedPass> passes() const;
  /// The first pass from the ordinal `first` on that is like `pass`.
  [[nodiscard]] std::optional<std::size_t> find_pass(const TracedPass& pass,
                                                     std::size_t first) const;
  [[nodiscard]] bool starts_with(std::span<const TracedPass> others) const;
  /// The trace itself, or its copy for smaller batches.
  [[nodiscard]] const std::shared_ptr<const Trace>& sized(std::int32_t size_class) const {
    return sizes.copy(size_class) ? sizes.copy(size_class) : trace;
  }
  /// Gives the trace and its copies other measurements. `change` must leave the uses alone.
  void amend(const ChangeTrace& change);
  /// The same for one size class alone.
  void amend(std::int32_t size_class, const ChangeTrace& change);
  /// Replaces the passes, and forgets all that refers to them.
  void change_passes(const std::vector<TracedPass>& others);
  /// Notes the passes of an iteration that kept to the trace.
  void note_taken(std::vector<TakenPass> taken);
  /// The trace that replay needs to do what the latest iterations did.
  [[nodiscard]] std::shared_ptr<const Trace> as_taken() const;

  std::shared_ptr<const Trace> trace;
  SizeClasses sizes;
  /// Tells it from all other traces of its list.
  std::int64_t generation = 0;
  /// The last iteration that ended under it kept to it.
  bool proven = false;
  /// It needs no more times.
  bool timed = false;

 private:
  /// The indices of all uses, sorted by id, and where each id's share starts.
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> first_of_id_;
  std::deque<std::vector<TakenPass>> recent_;
};

}  // namespace twinmem::detail

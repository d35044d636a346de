#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <twinmem/tracer/trace.h>

namespace twinmem::detail {

/// Passes with the same key do the same kind of work. See Note [Passes].
using PassKey = std::uint64_t;

struct PassMark {
  PassKey key = 0;
  /// The index of the pass's first use.
  std::int64_t start = 0;
};

/// A trace, with what it takes to find a place in it.
class KnownTrace {
 public:
  KnownTrace() = default;
  /// `marks` is empty if the passes are not known.
  KnownTrace(std::shared_ptr<const Trace> traced, std::vector<PassMark> marks, std::int64_t number);

  /// The indices at which `id` is used, in rising order.
  [[nodiscard]] std::span<const std::int64_t> indices_of(TensorId id) const;
  /// The first pass from the ordinal `first` on that has this key.
  [[nodiscard]] std::optional<std::size_t> find_pass(PassKey key, std::size_t first) const;
  /// Whether its first passes have the keys of `marks`.
  [[nodiscard]] bool starts_with(std::span<const PassMark> marks) const;
  /// Replaces the trace by a copy with other measurements. `change` must leave the uses alone.
  void amend(const std::function<void(Trace&)>& change);

  std::shared_ptr<const Trace> trace;
  std::vector<PassMark> passes;
  /// Tells it from all other traces of its list.
  std::int64_t generation = 0;
  /// The last iteration that ended under it kept to it.
  bool proven = false;
  /// An iteration that kept to it has been timed.
  bool timed = false;

 private:
  /// The indices of all uses, sorted by id, and where each id's share starts.
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> first_of_id_;
};

}  // namespace twinmem::detail

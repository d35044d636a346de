#include <array>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/tracer/trace_file.h>

namespace twinmem {
namespace {

/// These keep every sum of bytes or of seconds within range.
constexpr std::int64_t kMostBytes = std::int64_t{1} << 58;
constexpr double kMostSeconds = 1e9;
constexpr double kLeastRate = 1e-3;
constexpr double kMostRate = 1e18;

template <typename... Parts>
void require(bool holds, const Parts&... cause) {
  if (!holds) detail::fail<InvalidArgumentError>(cause...);
}

void check_bytes(std::int64_t bytes, std::string_view what) {
  require(bytes >= 0 && bytes <= kMostBytes, what, " must be between 0 and 2^58, not ", bytes);
}

void check_id(const Trace& trace, TensorId id, std::string_view list, std::int64_t row) {
  require(id >= 0 && id < std::ssize(trace.tensors), list, "[", row, "] names the tensor ", id,
          ", but there are ", trace.tensors.size());
}

void check_tensors(const Trace& trace) {
  std::int64_t total_bytes = 0;
  std::vector<bool> packed(trace.tensors.size());
  for (std::int64_t i = 0; i < std::ssize(trace.tensors); ++i) {
    const TracedTensor& tensor = trace.tensors[i];
    check_bytes(tensor.bytes, "a tensor's bytes");
    total_bytes += tensor.bytes;
    check_bytes(total_bytes, "the sum of the tensors' bytes");
    require(tensor.saves_seconds >= 0 && tensor.saves_seconds <= kMostSeconds,
            "a kept result must save between 0 and 1e9 seconds, not ", tensor.saves_seconds);
    for (const TensorId member : tensor.members) {
      check_id(trace, member, "tensors", i);
      require(!packed[member] && trace.tensors[member].members.empty(), "tensors[", i,
              "] packs the tensor ", member, ", which is a pack or is packed already");
      packed[member] = true;
    }
  }
}

void check_uses(const Trace& trace) {
  const std::int64_t count = std::ssize(trace.uses);
  require(count > 0, "it has no uses");
  require(trace.uses.back().adjusts, "its last use ends no period");
  require(std::ssize(trace.non_model_bytes) == count,
          "non_model_bytes needs an entry for each use");
  require(trace.period_seconds.empty() || std::ssize(trace.period_seconds) == count,
          "period_seconds needs an entry for each use, or none");
  std::int64_t used_bytes = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const TensorUse& use = trace.uses[i];
    check_id(trace, use.id, "uses", i);
    require(use.released_at > i && use.released_at <= count, "uses[", i, "] is released at ",
            use.released_at, ", which is not between ", i + 1, " and ", count);
    check_bytes(trace.non_model_bytes[i], "non_model_bytes");
    used_bytes += trace.tensors[use.id].bytes;
    check_bytes(used_bytes, "the sum of the bytes used");
  }
  for (const double seconds : trace.period_seconds) {
    require(seconds >= 0 && seconds <= kMostSeconds,
            "a period must last between 0 and 1e9 seconds, not ", seconds);
  }
  std::int64_t earliest = 0;
  for (std::int64_t i = 0; i < std::ssize(trace.frees); ++i) {
    const TensorFree& freed = trace.frees[i];
    check_id(trace, freed.id, "frees", i);
    require(freed.index >= earliest && freed.index <= count, "frees[", i, "] comes before use ",
            freed.index, ", which is not between ", earliest, " and ", count);
    earliest = freed.index;
  }
}

void check_passes(const Trace& trace) {
  std::int64_t earliest = 0;
  for (std::int64_t i = 0; i < std::ssize(trace.passes); ++i) {
    const std::int64_t start = trace.passes[i].start;
    require(start >= earliest && start <= std::ssize(trace.uses), "passes[", i, "] starts at use ",
            start, ", which is not between ", earliest, " and ", trace.uses.size());
    earliest = start;
  }
  for (const std::vector<TakenPass>& iteration : trace.recent) {
    require(!iteration.empty(), "a recent iteration has no passes");
    std::int32_t next = 0;
    for (const auto [pass, size_class] : iteration) {
      require(pass >= next && pass < std::ssize(trace.passes), "a recent iteration takes the pass ",
              pass, ", but the next can be ", next, " to ", std::ssize(trace.passes) - 1);
      require(size_class >= 0 && size_class < kSizeClassCount, "a size class is 0 to ",
              kSizeClassCount - 1, ", not ", size_class);
      next = pass + 1;
    }
  }
}

}  // namespace

std::string_view to_string(PassKind kind) {
  constexpr std::array<std::string_view, kPassKindCount> kNames = {
      "outside", "inference", "training", "after_backward", "step"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view to_string(Access access) {
  constexpr std::array<std::string_view, kAccessCount> kNames = {"read", "write", "create"};
  return kNames.at(static_cast<std::size_t>(access));
}

void check_trace(const Trace& trace) {
  check_tensors(trace);
  check_uses(trace);
  check_passes(trace);
  check_bytes(trace.fixed_bytes, "fixed_bytes");
  for (const double rate : {trace.h2d_bytes_per_second, trace.d2h_bytes_per_second}) {
    require(rate == 0 || (rate >= kLeastRate && rate <= kMostRate),
            "a link rate must be 0, or between 0.001 and 1e18 bytes a second, not ", rate);
  }
  const TracedLimits& limits = trace.limits;
  check_bytes(limits.slack_bytes, "slack_bytes");
  for (const std::int64_t bytes :
       {limits.device_bytes, limits.memory_limit_bytes, limits.model_data_limit_bytes}) {
    require(bytes > 0, "a limit must be above zero, not ", bytes);
  }
}

}  // namespace twinmem

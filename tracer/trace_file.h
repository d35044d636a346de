#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include <twinmem/tracer/trace.h>

namespace twinmem {

/// The newest version of the trace format, which is the one written.
inline constexpr std::int64_t kTraceVersion = 2;
/// A larger file is refused unread. This holds over twenty million uses.
inline constexpr std::int64_t kMostTraceBytes = std::int64_t{1} << 30;

/// Throws InvalidArgumentError, with the cause, unless the parts of `trace` agree with each other.
TWINMEM_API void check_trace(const Trace& trace);

TWINMEM_API std::string trace_to_json(const Trace& trace);
/// Throws InvalidArgumentError for a text that is cut, malformed or of a newer version.
TWINMEM_API Trace trace_from_json(std::string_view json);

/// If it fails, what was at `path` stays as it was.
TWINMEM_API void save_trace(const Trace& trace, const std::filesystem::path& path);
/// Throws InvalidArgumentError with the file's name and the cause.
TWINMEM_API Trace load_trace(const std::filesystem::path& path);

}  // namespace twinmem

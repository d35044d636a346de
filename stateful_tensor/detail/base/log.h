#pragma once

#include <cstdint>
#include <string>

#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

enum class LogLevel : std::uint8_t { Debug, Info, Warning };

/// Warnings are on by default. TWINMEM_LOG selects debug, info, warning or off.
bool log_enabled(LogLevel level);
void write_log(LogLevel level, const std::string& message);

template <typename... Parts>
void log(LogLevel level, const Parts&... parts) {
  if (log_enabled(level)) write_log(level, text(parts...));
}

}  // namespace twinmem::detail

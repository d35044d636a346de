// The only file that sees spdlog. It must see no PyTorch header: the two bring different fmt
// versions.
#include <cstdlib>
#include <memory>

#include <absl/strings/ascii.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {
namespace {

spdlog::logger* make_logger() {
  auto* logger = new spdlog::logger("twinmem", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("[twinmem %l] %v");
  logger->set_level(spdlog::level::warn);
  const char* setting = std::getenv("TWINMEM_LOG");
  if (setting == nullptr || *setting == '\0') return logger;
  const std::string name = absl::AsciiStrToLower(setting);
  const auto level = spdlog::level::from_str(name);
  if (level == spdlog::level::off && name != "off") {
    logger->warn("TWINMEM_LOG={} is not one of debug, info, warning and off", setting);
  } else {
    logger->set_level(level);
  }
  return logger;
}

// Never destroyed, so that destructors can log while the process exits.
spdlog::logger& logger() {
  static spdlog::logger* const instance = make_logger();
  return *instance;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  if (level == LogLevel::Debug) return spdlog::level::debug;
  return level == LogLevel::Info ? spdlog::level::info : spdlog::level::warn;
}

}  // namespace

bool log_enabled(LogLevel level) {
  return logger().should_log(to_spdlog(level));
}

void write_log(LogLevel level, const std::string& message) {
  logger().log(to_spdlog(level), "{}", message);
}

}  // namespace twinmem::detail

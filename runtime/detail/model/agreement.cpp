#include <c10/util/Exception.h>

#include <twinmem/runtime/detail/model/agreement.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {

const char* type_name(const std::exception& error) {
  if (dynamic_cast<const InvalidArgumentError*>(&error) != nullptr) return "InvalidArgumentError";
  if (dynamic_cast<const StateError*>(&error) != nullptr) return "StateError";
  if (dynamic_cast<const OutOfMemoryError*>(&error) != nullptr) return "OutOfMemoryError";
  if (dynamic_cast<const DiskError*>(&error) != nullptr) return "DiskError";
  if (dynamic_cast<const HostMemoryError*>(&error) != nullptr) return "HostMemoryError";
  if (dynamic_cast<const PolicyError*>(&error) != nullptr) return "PolicyError";
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) return "DeviceError";
  return "Error";
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

std::vector<std::string> agree(Exchange exchange, const std::string& doing,
                               absl::FunctionRef<std::string()> work) {
  // A report is the type of the error, which is empty after a success, a colon and a text.
  std::string report;
  std::exception_ptr failure;
  try {
    report = ":" + work();
  } catch (const std::exception& error) {
    failure = std::current_exception();
    const auto* relayed = dynamic_cast<const RelayedError*>(&error);
    report = text(relayed != nullptr ? relayed->original_type() : type_name(error), ":",
                  message_of(error));
  }
  std::vector<std::string> reports = exchange(report);
  if (failure) std::rethrow_exception(failure);
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const std::string type = reports[rank].substr(0, reports[rank].find(':'));
    reports[rank].erase(0, type.size() + 1);
    if (type.empty()) continue;
    throw RelayedError(text("rank ", rank, " failed while ", doing, ": ", reports[rank]), type);
  }
  return reports;
}

}  // namespace twinmem::detail

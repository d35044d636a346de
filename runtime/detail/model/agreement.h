#pragma once

#include <exception>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include <twinmem/stateful_tensor/errors.h>

namespace twinmem::detail {

/// Stands for an error that was raised on another rank or in another language.
class TWINMEM_API RelayedError : public StateError {
 public:
  RelayedError(const std::string& message, std::string original_type)
      : StateError(message), original_type_(std::move(original_type)) {}
  /// As `type_name` gives it.
  [[nodiscard]] const std::string& original_type() const { return original_type_; }

 private:
  std::string original_type_;
};

/// The name of the class in errors.h that `error` belongs to, such as "StateError". It is "Error"
/// for any other exception.
TWINMEM_API const char* type_name(const std::exception& error);

/// An exception's text, without the backtrace that PyTorch adds to its own.
std::string message_of(const std::exception& error);

/// Gives this rank's text to all ranks, and returns the text of each.
using Exchange = absl::FunctionRef<std::vector<std::string>(const std::string&)>;

/// Runs `work` on every rank, and returns each rank's result. If it fails on one, that rank throws
/// its own exception and the others a RelayedError, so none is left waiting.
std::vector<std::string> agree(Exchange exchange, const std::string& doing,
                               absl::FunctionRef<std::string()> work);

}  // namespace twinmem::detail

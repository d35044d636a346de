#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem {

/// An amount of memory: a number of bytes, or a fraction of a whole that is known later.
///
/// A number in (0, 1] is a fraction and a larger one is bytes. Text may carry a unit: KB, MB, GB
/// and TB are powers of 1000; KiB, MiB, GiB, TiB and the bare K, M, G, T are powers of 1024; % is a
/// fraction. Anything else throws InvalidArgumentError.
class TWINMEM_API Size {
 public:
  Size(double number);
  template <std::integral T>
  Size(T number) : Size(static_cast<double>(number)) {}
  Size(std::string_view text);
  Size(const char* text) : Size(std::string_view(text)) {}
  Size(const std::string& text) : Size(std::string_view(text)) {}

  [[nodiscard]] bool is_fraction() const { return fraction_ > 0; }
  [[nodiscard]] std::int64_t bytes_of(std::int64_t whole_bytes) const;

 private:
  std::int64_t bytes_ = 0;
  double fraction_ = 0;
};

/// "512 B", "1.50 GiB".
TWINMEM_API std::string format_bytes(std::int64_t bytes);

}  // namespace twinmem

#pragma once

#include <string>
#include <string_view>

#include <absl/strings/str_cat.h>

#include <twinmem/stateful_tensor/errors.h>

namespace twinmem::detail {

/// Some Abseil builds have a string_view of their own, which StrCat prefers to the standard one.
inline absl::string_view text_part(std::string_view part) {
  return {part.data(), part.size()};
}

template <typename T>
const T& text_part(const T& part) {
  return part;
}

template <typename... Parts>
std::string text(const Parts&... parts) {
  return absl::StrCat(text_part(parts)...);
}

/// Throws `E` with the parts joined as its message.
template <typename E, typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw E(text(parts...));
}

}  // namespace twinmem::detail

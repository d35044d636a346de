#pragma once

#include <string>

// PyTorch has a CHECK too, which aborts. Its header comes first, so that Catch2's is the one left.
#if __has_include(<c10/util/Logging.h>)
#include <c10/util/Logging.h>
#undef CHECK
#endif

// Debian 12 has Catch2 2, and newer systems have 3.
#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#else
#include <catch2/catch.hpp>
#endif

namespace twinmem::testing {

/// The message of the `E` that `call` throws, or a text that says it threw none.
template <typename E, typename Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const E& error) {
    return error.what();
  }
  return "(no error)";
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace twinmem::testing

/// Checks that `expression` throws `E` with `part` in its message.
#define CHECK_FAILS(expression, E, part)                                                    \
  do {                                                                                      \
    const std::string message = twinmem::testing::error_of<E>([&] { (void)(expression); }); \
    CAPTURE(message);                                                                       \
    CHECK(twinmem::testing::contains(message, part));                                       \
  } while (false)

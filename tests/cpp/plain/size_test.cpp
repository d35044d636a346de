#include <cmath>

#include <twinmem/stateful_tensor/errors.h>
#include <twinmem/stateful_tensor/size.h>

#include "testing.h"

using twinmem::InvalidArgumentError;
using twinmem::Size;

TEST_CASE("sizes are read as people type them") {
  constexpr std::int64_t kGiB = std::int64_t{1} << 30;
  const auto [text, bytes] =
      GENERATE_COPY(table<std::string, std::int64_t>({{"24GiB", 24 * kGiB},
                                                      {"24 gb", 24'000'000'000},
                                                      {"24G", 24 * kGiB},
                                                      {" 1.5GiB\n", 3 * kGiB / 2},
                                                      {"24\xc2\xa0GiB", 24 * kGiB},
                                                      {"800MB", 800'000'000},
                                                      {"2 Gigabytes", 2'000'000'000},
                                                      {"1 gibibyte", kGiB},
                                                      {"\xef\xbb\xbf"
                                                       "8Gi\r\n",
                                                       8 * kGiB},
                                                      {"80 %", 800},
                                                      {".5G", kGiB / 2},
                                                      {"1_000_000", 1'000'000},
                                                      {"24e9", 24'000'000'000},
                                                      {"1 B", 1},
                                                      {"80%", 800},
                                                      {"0.25", 250},
                                                      {"1", 1000},
                                                      {"2", 2}}));
  CAPTURE(text);
  CHECK(Size(text).bytes_of(1000) == bytes);
}

TEST_CASE("a number in (0, 1] is a fraction and a larger one is bytes") {
  CHECK(Size(0.5).bytes_of(1000) == 500);
  CHECK(Size(1).bytes_of(1000) == 1000);
  CHECK(Size(24e9).bytes_of(1000) == 24'000'000'000);
  for (const double number : {0.0, -1.0, 1.5, 1e30, std::nan("")}) {
    CHECK_THROWS_AS(Size(number), InvalidArgumentError);
  }
}

TEST_CASE("a size that does not parse is refused with its cause") {
  CHECK_FAILS(Size("lots"), InvalidArgumentError, "does not start with a number");
  CHECK_FAILS(Size(""), InvalidArgumentError, "does not start with a number");
  CHECK_FAILS(Size("24 GiBs"), InvalidArgumentError, "\"24 GiBs\": the unit is not known");
  CHECK_FAILS(Size("1,5GiB"), InvalidArgumentError, "comma");
  CHECK_FAILS(Size("1.000.000"), InvalidArgumentError, "underscores");
  CHECK_FAILS(Size("24 000 MB"), InvalidArgumentError, "underscores");
  CHECK_FAILS(Size("1.5"), InvalidArgumentError, "a fraction must be in (0, 1]");
  CHECK_FAILS(Size("120%"), InvalidArgumentError, "(0, 100]");
  CHECK_FAILS(Size("-3GiB"), InvalidArgumentError, "between 1 B");
  CHECK_FAILS(Size("1e999GiB"), InvalidArgumentError, "between 1 B");
}

TEST_CASE("bytes are shown in binary units") {
  CHECK(twinmem::format_bytes(512) == "512 B");
  CHECK(twinmem::format_bytes(std::int64_t{3} << 29) == "1.50 GiB");
}

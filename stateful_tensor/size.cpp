#include <array>
#include <cmath>
#include <optional>

#include <absl/strings/ascii.h>
#include <absl/strings/charconv.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem {
namespace {

constexpr double kMostBytes = 0x1p60;
constexpr std::size_t kMostShown = 64;

[[noreturn]] void refuse(std::string_view text, std::string_view cause) {
  detail::fail<InvalidArgumentError>("cannot read the size \"",
                                     absl::Utf8SafeCEscape(std::string(text.substr(0, kMostShown))),
                                     "\": ", cause, ". Write it like 24GiB, 800MB, 80% or 24e9");
}

std::optional<double> unit_bytes(const std::string& unit) {
  if (unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const auto prefix = std::string_view("kmgtp").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  constexpr std::array kDecimalWords = {"kilo", "mega", "giga", "tera", "peta"};
  constexpr std::array kBinaryWords = {"kibi", "mebi", "gibi", "tebi", "pebi"};
  const auto spelled = [&](const std::string& word) {
    return unit == word + "byte" || unit == word + "bytes";
  };
  const std::string rest = unit.substr(1);
  const auto power = static_cast<double>(prefix + 1);
  if (rest == "b" || spelled(kDecimalWords.at(prefix))) return std::pow(1000.0, power);
  if (rest.empty() || rest == "i" || rest == "ib" || spelled(kBinaryWords.at(prefix))) {
    return std::pow(1024.0, power);
  }
  return std::nullopt;
}

std::string without_digit_separators(const std::string& text) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool separator = text[i] == '_' && i > 0 && absl::ascii_isdigit(text[i - 1]) &&
                           absl::ascii_isdigit(text[i + 1]);
    if (!separator) plain += text[i];
  }
  return plain;
}

/// Why `number` is no size when it has no unit, or null.
const char* fault_of_bare(double number) {
  if (!std::isfinite(number) || number <= 0) return "it must be a finite number above zero";
  if (number > kMostBytes) return "it is too large";
  if (number > 1 && number < 1024 && number != std::floor(number)) {
    return "a fraction must be in (0, 1], and a number of bytes must be whole";
  }
  return nullptr;
}

}  // namespace

Size::Size(double number) {
  if (const char* fault = fault_of_bare(number)) refuse(absl::StrCat(number), fault);
  if (number <= 1) {
    fraction_ = number;
  } else {
    bytes_ = static_cast<std::int64_t>(number);
  }
}

Size::Size(std::string_view text) {
  // No-break spaces come with sizes that are pasted from a page, and a byte-order mark with those
  // read from a file.
  std::string plain =
      absl::StrReplaceAll(absl::AsciiStrToLower(detail::text_part(text)),
                          {{"\xc2\xa0", " "}, {"\xe2\x80\xaf", " "}, {"\xef\xbb\xbf", ""}});
  absl::StripAsciiWhitespace(&plain);
  if (plain.find(',') != std::string::npos) {
    refuse(text, "a comma may mark decimals or thousands, so use a point or underscores");
  }
  plain = without_digit_separators(plain);
  double number = 0;
  const char* const end = plain.data() + plain.size();
  const auto parsed = absl::from_chars(plain.data(), end, number);
  if (parsed.ec == std::errc::invalid_argument) refuse(text, "it does not start with a number");
  std::string unit(parsed.ptr, end);
  absl::StripAsciiWhitespace(&unit);

  if (!unit.empty() && (unit.front() == '.' || absl::ascii_isdigit(unit.front()))) {
    refuse(text, "digits can be grouped with underscores alone");
  }
  if (unit.empty()) {
    if (const char* fault = fault_of_bare(number)) refuse(text, fault);
    *this = Size(number);
  } else if (unit == "%") {
    fraction_ = number / 100;
    if (!(fraction_ > 0) || fraction_ > 1) refuse(text, "a percentage must be in (0, 100]");
  } else {
    const auto scale = unit_bytes(unit);
    if (!scale) refuse(text, "the unit is not known");
    const double bytes = number * *scale;
    if (!(bytes >= 1) || bytes > kMostBytes) refuse(text, "it must be between 1 B and 1024 PiB");
    bytes_ = std::llround(bytes);
  }
}

std::int64_t Size::bytes_of(std::int64_t whole_bytes) const {
  return is_fraction() ? std::llround(fraction_ * static_cast<double>(whole_bytes)) : bytes_;
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes > -1024 && bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; std::abs(value) >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.2f %s", value, kUnits.at(unit));
}

}  // namespace twinmem

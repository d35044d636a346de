// The trace format, both ways. A trace can have millions of rows, so no tree of it is ever built.
#include <array>
#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/tracer/detail/files.h>
#include <twinmem/tracer/trace_file.h>

namespace twinmem {
namespace {

using detail::fail;
using detail::text;
using Json = nlohmann::json;

constexpr std::string_view kFormat = "twinmem-trace";

std::string dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string dump_limit(std::int64_t bytes) {
  return bytes == kNever ? "null" : text(bytes);
}

std::string shown(std::string_view words) {
  constexpr std::size_t kMostShown = 160;
  return absl::Utf8SafeCEscape(std::string(words.substr(0, kMostShown)));
}

/// Appends a key and its list, one row to a line.
class ListWriter {
 public:
  ListWriter(std::string& json, const char* key) : json_(json) {
    absl::StrAppend(&json_, ",\n\"", key, "\": [");
  }
  template <typename... Parts>
  void row(const Parts&... parts) {
    absl::StrAppend(&json_, std::exchange(separator_, ",\n"), detail::text_part(parts)...);
  }
  void close() { json_ += "\n]"; }

 private:
  std::string& json_;
  const char* separator_ = "\n";
};

/// A scalar, or the start of a list or an object.
struct Value {
  enum class Type : std::uint8_t { Null, Whole, Number, Text, List, Object, Other };
  Type type = Type::Other;
  std::int64_t whole = 0;
  double number = 0;
  std::string_view words;
};

/// Takes the parser's events. After the first fault it goes on, looking only for the format and the
/// version, which explain a fault better and may come last.
class Reader {
 public:
  explicit Reader(std::string_view json) : json_(json) {}

  Trace read() {
    Json::sax_parse(json_.data(), json_.data() + json_.size(), this);
    if (is_trace_ && version_ > kTraceVersion) {
      fail<InvalidArgumentError>("it has version ", version_,
                                 ", and this twinmem reads up to version ", kTraceVersion,
                                 ". Upgrade twinmem");
    }
    if (!syntax_fault_.empty()) fail<InvalidArgumentError>(syntax_fault_);
    if (!is_trace_)
      fail<InvalidArgumentError>("it is JSON, but lacks \"format\": \"", kFormat, "\"");
    if (version_ < 1) fail<InvalidArgumentError>("it lacks a \"version\" of 1 or more");
    if (!fault_.empty()) fail<InvalidArgumentError>(fault_);
    for (const char* key : {"tensors", "uses", "periods"}) {
      if (!keys_.contains(key)) fail<InvalidArgumentError>("it lacks \"", key, "\"");
    }
    spread_periods();
    check_trace(trace_);
    return std::move(trace_);
  }

  bool null() { return take({.type = Type::Null}); }
  bool boolean(bool /*value*/) { return take({}); }
  bool binary(Json::binary_t& /*value*/) { return take({}); }
  bool number_integer(std::int64_t value) {
    return take({Type::Whole, value, static_cast<double>(value)});
  }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : take({Type::Number, 0, static_cast<double>(value)});
  }
  bool number_float(double value, const std::string& /*spelling*/) {
    const bool whole = std::abs(value) < 0x1p63 && value == std::floor(value);
    return whole ? number_integer(static_cast<std::int64_t>(value))
                 : take({Type::Number, 0, value});
  }
  bool string(std::string& value) { return take({.type = Type::Text, .words = value}); }
  bool start_array(std::size_t /*size*/) { return open(Type::List); }
  bool start_object(std::size_t /*size*/) { return open(Type::Object); }
  bool end_array() { return close(); }
  bool end_object() { return close(); }

  bool key(std::string& name) {
    if (depth_ != 1) {
      if (depth_ == (section_ == Section::Limits ? 2 : 3)) field_ = name;
      return true;
    }
    key_ = name;
    section_ = name == "uses"      ? Section::Uses
               : name == "periods" ? Section::Periods
               : name == "frees"   ? Section::Frees
               : name == "passes"  ? Section::Passes
               : name == "recent"  ? Section::Recent
               : name == "tensors" ? Section::Tensors
               : name == "limits"  ? Section::Limits
                                   : Section::Other;
    row_ = -1;
    if (section_ != Section::Other && !keys_.insert(name).second) refuse("appears twice");
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& error) {
    const std::string_view message = error.what();
    syntax_fault_ = position > json_.size() && depth_ > 0
                        ? text("it is cut short after ", json_.size(), " bytes")
                        : text("it is not JSON: ", shown(message.substr(message.find(' ') + 1)));
    return false;
  }

 private:
  using Type = Value::Type;
  enum class Section : std::uint8_t {
    Other,
    Limits,
    Tensors,
    Uses,
    Periods,
    Frees,
    Passes,
    Recent
  };
  struct Period {
    std::int64_t uses = 0;
    std::int64_t non_model_bytes = 0;
    std::optional<double> seconds;
  };

  template <typename... Parts>
  void refuse(const Parts&... cause) {
    if (fault_.empty()) fault_ = text(key_, row_ < 0 ? "" : text("[", row_, "]"), " ", cause...);
  }

  std::int64_t whole(const Value& value, std::string_view what) {
    if (value.type != Type::Whole) refuse("needs a whole number for ", what);
    return value.whole;
  }

  double number(const Value& value, std::string_view what) {
    if (value.type != Type::Whole && value.type != Type::Number)
      refuse("needs a number for ", what);
    return value.number;
  }

  TensorId id(const Value& value) {
    if (std::in_range<TensorId>(whole(value, "a tensor")))
      return static_cast<TensorId>(value.whole);
    refuse("names the tensor ", value.whole, ", which does not exist");
    return 0;
  }

  template <typename Enum, std::size_t kCount>
  Enum choice(const Value& value, const char* choices) {
    for (std::size_t i = 0; i < kCount; ++i) {
      if (value.words == to_string(static_cast<Enum>(i))) return static_cast<Enum>(i);
    }
    refuse("needs ", choices, ", not \"", shown(value.words), "\"");
    return {};
  }

  bool open(Type type) {
    take({.type = type});
    ++depth_;
    return true;
  }

  bool close() {
    if (--depth_ != 2 || !fault_.empty()) return true;
    if (section_ == Section::Tensors && !sized_) refuse("lacks \"bytes\"");
    if (section_ > Section::Tensors && column_ != (section_ == Section::Frees ? 2 : 3)) {
      refuse("needs ", section_ == Section::Frees ? 2 : 3, " entries, not ", column_);
    }
    return true;
  }

  bool take(const Value& value) {
    if (depth_ == 1) {
      take_top(value);
    } else if (!fault_.empty() || section_ == Section::Other) {
      return true;
    } else if (section_ == Section::Limits) {
      if (depth_ == 2) take_limit(value);
    } else if (depth_ == 2) {
      start_row(value);
    } else if (section_ == Section::Tensors) {
      take_field(value);
    } else {
      take_cell(value);
    }
    return true;
  }

  void take_top(const Value& value) {
    if (section_ == Section::Limits) {
      if (value.type != Type::Object) refuse("must be an object");
    } else if (section_ != Section::Other) {
      if (value.type != Type::List) refuse("must be a list");
    } else if (key_ == "format") {
      is_trace_ = value.words == kFormat;
    } else if (key_ == "version") {
      version_ = value.whole;
    } else if (key_ == "fixed_bytes") {
      trace_.fixed_bytes = whole(value, "its value");
    } else if (key_ == "recomputes") {
      trace_.recomputes = whole(value, "its value") != 0;
    } else if (key_ == "h2d_bytes_per_second") {
      trace_.h2d_bytes_per_second = number(value, "its value");
    } else if (key_ == "d2h_bytes_per_second") {
      trace_.d2h_bytes_per_second = number(value, "its value");
    }
  }

  void take_limit(const Value& value) {
    TracedLimits& limits = trace_.limits;
    if (value.type == Type::Null) return;
    if (field_ == "device_bytes") limits.device_bytes = whole(value, field_);
    if (field_ == "memory_limit_bytes") limits.memory_limit_bytes = whole(value, field_);
    if (field_ == "model_data_limit_bytes") limits.model_data_limit_bytes = whole(value, field_);
    if (field_ == "slack_bytes") limits.slack_bytes = whole(value, field_);
  }

  void start_row(const Value& value) {
    ++row_;
    column_ = 0;
    sized_ = false;
    if (section_ == Section::Tensors) {
      if (value.type != Type::Object) refuse("must be an object");
      trace_.tensors.emplace_back();
      return;
    }
    if (value.type != Type::List) refuse("must be a list");
    if (section_ == Section::Uses) trace_.uses.emplace_back();
    if (section_ == Section::Periods) periods_.emplace_back();
    if (section_ == Section::Frees) trace_.frees.emplace_back();
    if (section_ == Section::Passes) trace_.passes.emplace_back();
  }

  void take_field(const Value& value) {
    TracedTensor& tensor = trace_.tensors.back();
    if (depth_ > 3) {
      if (field_ == "members") tensor.members.push_back(id(value));
    } else if (field_ == "name") {
      if (value.type != Type::Text) refuse("needs a text for its name");
      tensor.name = value.words;
    } else if (field_ == "kind") {
      tensor.kind = choice<TensorKind, kTensorKindCount>(
          value, "a kind of weight, gradient, optimizer_state, activation or other");
    } else if (field_ == "bytes") {
      tensor.bytes = whole(value, "its bytes");
      sized_ = true;
    } else if (field_ == "saves_seconds") {
      tensor.saves_seconds = number(value, "its saved seconds");
    } else if (field_ == "members" && value.type != Type::List) {
      refuse("needs a list for its members");
    }
  }

  void take_cell(const Value& value) {
    const std::int64_t column = column_++;
    if (section_ == Section::Uses) {
      TensorUse& use = trace_.uses.back();
      if (column == 0) use.id = id(value);
      if (column == 1)
        use.access = choice<Access, kAccessCount>(value, "an access of read, write or create");
      if (column == 2) use.released_at = whole(value, "its release");
    } else if (section_ == Section::Periods) {
      Period& period = periods_.back();
      if (column == 0) period.uses = whole(value, "its count of uses");
      if (column == 1) period.non_model_bytes = whole(value, "its non-model bytes");
      if (column == 2 && value.type != Type::Null) period.seconds = number(value, "its seconds");
    } else if (section_ == Section::Passes) {
      take_pass_cell(column, value);
    } else if (section_ == Section::Recent) {
      take_recent_cell(column, value);
    } else {
      if (column == 0) trace_.frees.back().id = id(value);
      if (column == 1) trace_.frees.back().index = whole(value, "its place");
    }
  }

  void take_pass_cell(std::int64_t column, const Value& value) {
    TracedPass& pass = trace_.passes.back();
    if (column == 0) {
      pass.kind = choice<PassKind, kPassKindCount>(
          value, "a kind of outside, inference, training, after_backward or step");
    } else if (column == 1) {
      if (value.type != Type::Text) refuse("needs a text for its module");
      pass.module = value.words;
    } else {
      pass.start = whole(value, "its start");
    }
  }

  void take_recent_cell(std::int64_t column, const Value& value) {
    const std::int64_t number = whole(value, "each entry");
    auto& recent = trace_.recent;
    if (!std::in_range<std::int32_t>(number)) {
      refuse("has the entry ", number, ", which is too large");
    } else if (column == 0) {
      if (number == std::ssize(recent)) recent.emplace_back();
      if (recent.empty() || number != std::ssize(recent) - 1) {
        return refuse("is of the iteration ", number, ", but iterations count up from 0");
      }
      recent.back().emplace_back();
    } else {
      TakenPass& taken = recent.back().back();
      (column == 1 ? taken.pass : taken.size_class) = static_cast<std::int32_t>(number);
    }
  }

  /// In memory, what a period measured is kept with its uses.
  void spread_periods() {
    const std::int64_t count = std::ssize(trace_.uses);
    const bool timed = !periods_.empty() && periods_.front().seconds;
    if (timed) trace_.period_seconds.resize(count);
    trace_.non_model_bytes.reserve(count);
    std::int64_t end = 0;
    for (std::size_t i = 0; i < periods_.size(); ++i) {
      const Period& period = periods_[i];
      if (period.uses < 1 || period.uses > count - end) {
        fail<InvalidArgumentError>("periods[", i, "] has ", period.uses,
                                   " uses, but needs at least one, and ", count - end, " are left");
      }
      if (period.seconds.has_value() != timed) {
        fail<InvalidArgumentError>("periods[", i,
                                   "] differs from the first: all periods have seconds, or none");
      }
      end += period.uses;
      trace_.uses[end - 1].adjusts = true;
      trace_.non_model_bytes.resize(end, period.non_model_bytes);
      if (timed) trace_.period_seconds[end - 1] = *period.seconds;
    }
    if (end < count)
      fail<InvalidArgumentError>("its periods cover ", end, " of its ", count, " uses");
  }

  std::string_view json_;
  Trace trace_;
  std::vector<Period> periods_;
  bool is_trace_ = false;
  std::int64_t version_ = 0;
  std::string syntax_fault_;
  std::string fault_;

  // The place in the text: the top-level key, the row in its list, and the field or column in that.
  std::int64_t depth_ = 0;
  std::set<std::string> keys_;
  std::string key_;
  Section section_ = Section::Other;
  std::int64_t row_ = -1;
  std::string field_;
  std::int64_t column_ = 0;
  bool sized_ = false;
};

/// Windows PowerShell saves text as UTF-16. Characters beyond ASCII become JSON's own escapes.
std::optional<std::string> from_utf16(std::string_view bytes) {
  const bool big_endian = bytes.starts_with("\xfe\xff");
  if (!big_endian && !bytes.starts_with("\xff\xfe")) return std::nullopt;
  std::string json;
  for (std::size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(bytes[big_endian ? i : i + 1]) * 256U +
                          static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
    if (unit < 0x80) {
      json += static_cast<char>(unit);
    } else {
      absl::StrAppend(&json, "\\u", absl::Hex(unit, absl::kZeroPad4));
    }
  }
  return json;
}

}  // namespace

std::string trace_to_json(const Trace& trace) {
  check_trace(trace);
  const TracedLimits& limits = trace.limits;
  std::string json = text("{\n\"format\": \"", kFormat, "\",\n\"version\": ", kTraceVersion,
                          ",\n\"h2d_bytes_per_second\": ", dump(trace.h2d_bytes_per_second),
                          ",\n\"d2h_bytes_per_second\": ", dump(trace.d2h_bytes_per_second),
                          ",\n\"fixed_bytes\": ", trace.fixed_bytes,
                          ",\n\"recomputes\": ", trace.recomputes ? 1 : 0,
                          ",\n\"limits\": {\"device_bytes\":", dump_limit(limits.device_bytes),
                          ",\"memory_limit_bytes\":", dump_limit(limits.memory_limit_bytes),
                          ",\"model_data_limit_bytes\":", dump_limit(limits.model_data_limit_bytes),
                          ",\"slack_bytes\":", limits.slack_bytes, "}");
  ListWriter tensors(json, "tensors");
  for (const TracedTensor& tensor : trace.tensors) {
    tensors.row("{\"name\":", dump(tensor.name), ",\"kind\":\"", to_string(tensor.kind),
                "\",\"bytes\":", tensor.bytes,
                tensor.members.empty() ? "" : ",\"members\":" + dump(tensor.members),
                tensor.saves_seconds == 0 ? "" : ",\"saves_seconds\":" + dump(tensor.saves_seconds),
                "}");
  }
  tensors.close();
  ListWriter uses(json, "uses");
  for (const TensorUse& use : trace.uses) {
    uses.row("[", use.id, ",\"", to_string(use.access), "\",", use.released_at, "]");
  }
  uses.close();
  ListWriter periods(json, "periods");
  std::size_t start = 0;
  for (std::size_t i = 0; i < trace.uses.size(); ++i) {
    if (!trace.uses[i].adjusts) continue;
    periods.row("[", i + 1 - std::exchange(start, i + 1), ",", trace.non_model_bytes[i], ",",
                trace.period_seconds.empty() ? "null" : dump(trace.period_seconds[i]), "]");
  }
  periods.close();
  ListWriter frees(json, "frees");
  for (const TensorFree& freed : trace.frees) frees.row("[", freed.id, ",", freed.index, "]");
  frees.close();
  if (!trace.passes.empty()) {
    ListWriter passes(json, "passes");
    for (const TracedPass& pass : trace.passes) {
      passes.row("[\"", to_string(pass.kind), "\",", dump(pass.module), ",", pass.start, "]");
    }
    passes.close();
  }
  if (!trace.recent.empty()) {
    ListWriter recent(json, "recent");
    for (std::size_t i = 0; i < trace.recent.size(); ++i) {
      for (const auto [pass, size_class] : trace.recent[i]) {
        recent.row("[", i, ",", pass, ",", size_class, "]");
      }
    }
    recent.close();
  }
  json += "\n}\n";
  return json;
}

Trace trace_from_json(std::string_view json) {
  if (json.empty()) fail<InvalidArgumentError>("it is empty");
  if (json.starts_with("\x1f\x8b"))
    fail<InvalidArgumentError>("it is compressed with gzip. Unpack it first");
  const std::optional<std::string> converted = from_utf16(json);
  return Reader(converted ? *converted : json).read();
}

void save_trace(const Trace& trace, const std::filesystem::path& path) {
  detail::write_file(path, trace_to_json(trace));
}

Trace load_trace(const std::filesystem::path& path) {
  try {
    return trace_from_json(detail::read_file(path, kMostTraceBytes));
  } catch (const InvalidArgumentError& error) {
    fail<InvalidArgumentError>("cannot read the trace ", path.string(), ": ", error.what());
  }
}

}  // namespace twinmem

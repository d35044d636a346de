#include <algorithm>
#include <bit>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <twinmem/runtime/detail/checkpoint/format.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>

namespace twinmem::detail {
namespace {

using c10::ScalarType;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int kVersion = 1;
constexpr const char* kFormat = "twinmem-checkpoint";
/// The limit of the safetensors format.
constexpr std::int64_t kMostHeaderBytes = 100'000'000;
constexpr std::int64_t kMostElements = std::int64_t{1} << 56;
constexpr int kMostDepth = 200;

constexpr std::array<std::pair<const char*, ScalarType>, 19> kDtypes = {{
    {"BOOL", ScalarType::Bool},
    {"U8", ScalarType::Byte},
    {"I8", ScalarType::Char},
    {"U16", ScalarType::UInt16},
    {"I16", ScalarType::Short},
    {"U32", ScalarType::UInt32},
    {"I32", ScalarType::Int},
    {"U64", ScalarType::UInt64},
    {"I64", ScalarType::Long},
    {"F8_E4M3", ScalarType::Float8_e4m3fn},
    {"F8_E4M3FNUZ", ScalarType::Float8_e4m3fnuz},
    {"F8_E5M2", ScalarType::Float8_e5m2},
    {"F8_E5M2FNUZ", ScalarType::Float8_e5m2fnuz},
    {"F8_E8M0", ScalarType::Float8_e8m0fnu},
    {"F16", ScalarType::Half},
    {"BF16", ScalarType::BFloat16},
    {"F32", ScalarType::Float},
    {"F64", ScalarType::Double},
    {"C64", ScalarType::ComplexFloat},
}};

const char* name_of(ScalarType dtype) {
  for (const auto& [name, known] : kDtypes) {
    if (known == dtype) return name;
  }
  return nullptr;
}

/// Runs a parser, and gives its complaints the name of the file.
template <typename Parse>
auto parsing(const std::string& origin, const char* expected, Parse parse) {
  try {
    return parse();
  } catch (const json::exception& error) {
    fail<InvalidArgumentError>(origin, " is not ", expected, ": ", error.what());
  } catch (const InvalidArgumentError& error) {
    fail<InvalidArgumentError>(origin, " is not ", expected, ": ", error.what());
  }
}

/// Unlike `json::parse` it refuses a key that comes twice in one object, and a zero byte.
json parse_json(const std::string& content) {
  if (content.find('\0') != std::string::npos) fail<InvalidArgumentError>("it has a zero byte");
  std::vector<std::set<std::string>> keys;
  return json::parse(content, [&](int depth, json::parse_event_t event, const json& value) {
    // Writing JSON out again recurses, so the depth needs a bound.
    if (depth > kMostDepth) fail<InvalidArgumentError>("it is nested too deeply");
    if (event == json::parse_event_t::object_start) keys.emplace_back();
    if (event == json::parse_event_t::object_end) keys.pop_back();
    if (event == json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second) {
      fail<InvalidArgumentError>("it has ", value.dump(), " twice");
    }
    return true;
  });
}

/// It covers the values alone, so an editor or a version control system may change the spacing.
std::string checksum_of(const json& value) {
  const std::string content = value.dump();
  Checksum checksum;
  checksum.add(content.data(), std::ssize(content));
  return checksum.hex();
}

void seal(json& value) {
  if (value.is_object()) value["fletcher4"] = checksum_of(std::as_const(value));
}

/// Takes the checksum out of an object, and returns whether it matches. The first release wrote
/// none.
bool unseal(json& value) {
  if (!value.is_object() || !value.contains("fletcher4")) return true;
  const json saved = value["fletcher4"];
  value.erase("fletcher4");
  return saved == checksum_of(value);
}

std::int64_t count_in(const json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kMostElements) {
    fail<InvalidArgumentError>(value.dump(), " is no size");
  }
  return value.get<std::int64_t>();
}

std::string file_name_in(const json& value) {
  auto name = value.get<std::string>();
  if (name.empty() || name.find_first_of({"/\0", 2}) != std::string::npos) {
    fail<InvalidArgumentError>(value.dump(), " is not the name of a file in the same folder");
  }
  return name;
}

TensorType type_in(const std::string& name, const json& entry) {
  const auto dtype = entry.at("dtype").get<std::string>();
  const auto* known = std::find_if(kDtypes.begin(), kDtypes.end(),
                                   [&](const auto& other) { return dtype == other.first; });
  if (known == kDtypes.end()) fail<InvalidArgumentError>(name, " has the unknown dtype ", dtype);
  TensorType type{.dtype = known->second};
  std::int64_t numel = 1;
  for (const json& size : entry.at("shape").get_ref<const json::array_t&>()) {
    const std::int64_t factor = std::max<std::int64_t>(type.shape.emplace_back(count_in(size)), 1);
    if (factor > kMostElements / numel) fail<InvalidArgumentError>(name, " is too large");
    numel *= factor;
  }
  return type;
}

json to_json(const TensorType& type) {
  return {{"dtype", name_of(type.dtype)}, {"shape", type.shape}};
}

const json::object_t& members(const json& value) {
  return value.get_ref<const json::object_t&>();
}

void check_metadata(const json& metadata) {
  if (metadata.is_null()) return;
  for (const auto& [key, value] : members(metadata)) {
    if (!value.is_string()) fail<InvalidArgumentError>("its metadata ", key, " is no text");
  }
}

/// The tensors must follow each other from `begin` to `end`. A file that a transfer has made longer
/// would otherwise give other values with no complaint.
void check_coverage(const std::map<std::string, FileEntry>& entries, std::int64_t begin,
                    std::int64_t end) {
  std::vector<std::tuple<std::int64_t, std::int64_t, const std::string*>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [key, entry] : entries) {
    ranges.emplace_back(entry.offset_bytes, entry.type.numel() * entry.type.element_bytes(), &key);
  }
  std::sort(ranges.begin(), ranges.end());
  for (const auto& [offset, bytes, key] : ranges) {
    if (offset != begin) {
      fail<InvalidArgumentError>(*key,
                                 offset < begin ? " overlaps another tensor" : " follows a gap");
    }
    begin += bytes;
  }
  if (begin == end) return;
  fail<InvalidArgumentError>("it is ", end - begin, " bytes longer than its tensors. Copy or ",
                             "download it again");
}

}  // namespace

std::int64_t TensorType::numel() const {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

std::int64_t TensorType::element_bytes() const {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::string TensorType::describe() const {
  const char* name = name_of(dtype);
  return text(name != nullptr ? name : c10::toString(dtype), " [", absl::StrJoin(shape, ", "), "]");
}

void check_storable(const std::string& name, ScalarType dtype) {
  if (name_of(dtype) != nullptr) return;
  fail<InvalidArgumentError>("cannot save ", name, ": safetensors has no ", c10::toString(dtype),
                             " type. Use torch.save for this model");
}

std::map<std::string, FileEntry> read_header(const File& file) {
  const std::int64_t size = file.size();
  return parsing(file.path().string(), "a whole safetensors file", [&] {
    std::int64_t header_bytes = -1;
    if (size >= 8) file.read(0, &header_bytes, 8);
    if (header_bytes < 0 || header_bytes > std::min(size - 8, kMostHeaderBytes)) {
      const bool pointer = file.read(0, std::min<std::int64_t>(size, 7)) == "version";
      fail<InvalidArgumentError>(pointer ? "it is a Git LFS pointer. Run git lfs pull"
                                         : "it does not start with a header");
    }
    const std::string content = file.read(8, header_bytes);
    if (content.starts_with("\xEF\xBB\xBF")) fail<InvalidArgumentError>("it has a byte-order mark");
    const json header = parse_json(content);
    std::map<std::string, FileEntry> entries;
    for (const auto& [key, entry] : members(header)) {
      if (key == "__metadata__") {
        check_metadata(entry);
        continue;
      }
      const TensorType type = type_in(key, entry);
      if (entry.at("data_offsets").size() != 2)
        fail<InvalidArgumentError>(key, " has no two offsets");
      const std::int64_t begin = 8 + header_bytes + count_in(entry.at("data_offsets").at(0));
      const std::int64_t end = 8 + header_bytes + count_in(entry.at("data_offsets").at(1));
      if (end - begin != type.numel() * type.element_bytes()) {
        fail<InvalidArgumentError>(key, " is ", type.describe(), " but has ", end - begin,
                                   " bytes");
      }
      if (end > size) fail<InvalidArgumentError>("it is cut short before the end of ", key);
      entries[key] = {type, begin};
    }
    check_coverage(entries, 8 + header_bytes, size);
    return entries;
  });
}

std::string make_header(const std::vector<std::pair<std::string, TensorType>>& tensors) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const auto& [key, type] : tensors) {
    if (header.contains(key)) fail<InvalidArgumentError>("two tensors are named ", key);
    const std::int64_t begin = std::exchange(offset, offset + type.numel() * type.element_bytes());
    (header[key] = to_json(type))["data_offsets"] = {begin, offset};
  }
  std::string content = header.dump();
  content.resize((content.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{content.size()});
  return std::string(length.begin(), length.end()) + content;
}

json parse_description(const std::string& json) {
  return parsing("the extra data", "JSON", [&] { return parse_json(json); });
}

Index Index::parse(const std::string& content, const std::string& origin) {
  return parsing(origin, "a checkpoint index that this twinmem can read", [&] {
    json root = parse_json(content);
    if (root.at("format") != kFormat) fail<InvalidArgumentError>("its format is another");
    if (root.at("version") != kVersion) {
      fail<InvalidArgumentError>("its version is ", root.at("version").dump(), ", not ", kVersion);
    }
    Index index;
    const bool extra_intact = unseal(root.at("extra"));
    index.extra = root["extra"].dump();
    root.erase("extra");
    index.changed = !unseal(root) || !extra_intact;
    for (const auto& [section, tensors] : members(root.at("tensors"))) {
      for (const auto& [name, entry] : members(tensors)) {
        StoredTensor& tensor = index.sections[section][name] = {.type = type_in(name, entry)};
        for (const json& part : entry.at("parts")) {
          tensor.parts.push_back({file_name_in(part.at("file")), part.at("key").get<std::string>(),
                                  count_in(part.at("begin")), count_in(part.at("end")),
                                  part.at("fletcher4").get<std::string>()});
        }
      }
    }
    return index;
  });
}

std::string Index::dump() const {
  json root = {{"format", kFormat}, {"version", kVersion}, {"tensors", json::object()}};
  for (const auto& [section, tensors] : sections) {
    for (const auto& [name, tensor] : tensors) {
      json& parts = (root["tensors"][section][name] = to_json(tensor.type))["parts"];
      parts = json::array();
      for (const StoredPart& part : tensor.parts) {
        parts.push_back({{"file", part.file},
                         {"key", part.key},
                         {"begin", part.begin},
                         {"end", part.end},
                         {"fletcher4", part.checksum}});
      }
    }
  }
  seal(root);
  seal(root["extra"] = parse_description(extra));
  return root.dump(1) + "\n";
}

void Index::merge(const Index& other) {
  for (const auto& [section, tensors] : other.sections) {
    for (const auto& [name, tensor] : tensors) {
      const auto [known, is_new] = sections[section].try_emplace(name, tensor);
      if (is_new) continue;
      if (known->second.type != tensor.type) {
        fail<InvalidArgumentError>(name, " is both ", known->second.type.describe(), " and ",
                                   tensor.type.describe());
      }
      known->second.parts.insert(known->second.parts.end(), tensor.parts.begin(),
                                 tensor.parts.end());
    }
  }
}

void Index::check_whole(const std::string& origin) {
  for (auto& [section, tensors] : sections) {
    for (auto& [name, tensor] : tensors) {
      std::sort(tensor.parts.begin(), tensor.parts.end(), [](const auto& a, const auto& b) {
        return std::pair(a.begin, a.end) < std::pair(b.begin, b.end);
      });
      std::int64_t covered = 0;
      bool joined = true;
      for (const StoredPart& part : tensor.parts) {
        joined = joined && part.begin == covered && part.end >= part.begin;
        covered = part.end;
      }
      if (!joined || covered != tensor.type.numel()) {
        fail<InvalidArgumentError>(origin, " does not hold each element of ", name, " once");
      }
    }
  }
}

std::vector<std::string> files_in_weight_map(const File& file) {
  return parsing(file.path().string(), "an index of safetensors files", [&] {
    const json root = parse_json(file.read(0, std::min(file.size(), kMostHeaderBytes)));
    std::set<std::string> names;
    for (const auto& [key, name] : members(root.at("weight_map"))) names.insert(file_name_in(name));
    return std::vector(names.begin(), names.end());
  });
}

void Checksum::add(const void* data, std::int64_t bytes) {
  std::array<std::uint64_t, 4> sums = sums_;
  const auto add_word = [&](std::int64_t at, std::size_t length) {
    std::uint32_t word = 0;
    std::memcpy(&word, static_cast<const char*>(data) + at, length);
    sums[3] += sums[2] += sums[1] += sums[0] += word;
  };
  std::int64_t at = 0;
  for (; at + 4 <= bytes; at += 4) add_word(at, 4);
  if (at < bytes) add_word(at, bytes - at);
  sums_ = sums;
}

std::string Checksum::hex() const {
  return absl::StrFormat("%016x%016x%016x%016x", sums_[0], sums_[1], sums_[2], sums_[3]);
}

}  // namespace twinmem::detail

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <c10/core/ScalarType.h>
#include <nlohmann/json_fwd.hpp>

#include <twinmem/runtime/detail/checkpoint/file.h>

// The safetensors header and the checkpoint's index. docs/checkpoints.md describes both. A text
// that cannot be used throws InvalidArgumentError.
namespace twinmem::detail {

inline constexpr const char* kIndexName = "twinmem-checkpoint.json";

struct TensorType {
  c10::ScalarType dtype = c10::kFloat;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] std::int64_t element_bytes() const;
  [[nodiscard]] std::string describe() const;
  bool operator==(const TensorType&) const = default;
};

/// Throws unless safetensors has a name for the type of the tensor `name`.
void check_storable(const std::string& name, c10::ScalarType dtype);

struct FileEntry {
  TensorType type;
  /// From the start of the file.
  std::int64_t offset_bytes = 0;
};

std::map<std::string, FileEntry> read_header(const File& file);
/// What comes before the values of `tensors`, which follow in this order without gaps.
std::string make_header(const std::vector<std::pair<std::string, TensorType>>& tensors);

/// The elements [begin, end) of a tensor, in row-major order, are `key` of `file`.
struct StoredPart {
  std::string file;
  std::string key;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// Empty for a file that twinmem did not write.
  std::string checksum;
};

struct StoredTensor {
  TensorType type;
  std::vector<StoredPart> parts;
};

struct Index {
  /// By section, such as "model", and then by name. Tied names list the same parts.
  std::map<std::string, std::map<std::string, StoredTensor>> sections;
  /// JSON that describes the optimizers, the random state and the user's own data.
  std::string extra = "null";
  /// `parse` found a checksum of the index itself, and it does not match.
  bool changed = false;

  /// `origin` is for messages.
  static Index parse(const std::string& json, const std::string& origin);
  [[nodiscard]] std::string dump() const;
  /// Adds the parts that another rank wrote.
  void merge(const Index& other);
  /// Sorts the parts, and throws unless they cover each tensor exactly.
  void check_whole(const std::string& origin);
};

/// Parses a part of the index's description, which `Index::extra` holds.
nlohmann::json parse_description(const std::string& json);

/// The files that the `weight_map` of a Hugging Face index names.
std::vector<std::string> files_in_weight_map(const File& file);

/// Fletcher's checksum with four 64-bit sums over 32-bit words, the last word padded with zeros.
class Checksum {
 public:
  /// Only the last call may give a part of a word.
  void add(const void* data, std::int64_t bytes);
  [[nodiscard]] std::string hex() const;

 private:
  std::array<std::uint64_t, 4> sums_{};
};

}  // namespace twinmem::detail

#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/checkpoint/format.h>
#include <twinmem/runtime/detail/checkpoint/piece.h>

namespace twinmem::detail {

class DiskFile;
class RuntimeCore;

/// The first few of `names` for a message, and how many more there are.
std::string some_of(std::vector<std::string> names);

/// Reads a checkpoint, or weights that another program saved as safetensors. Whatever does not fit
/// or is damaged throws InvalidArgumentError.
class TWINMEM_API CheckpointReader {
 public:
  /// `path` is a checkpoint, a safetensors file, a Hugging Face index of such files, or a folder
  /// with any of these. The tensors of other programs are in the model's section.
  explicit CheckpointReader(const std::filesystem::path& path);
  ~CheckpointReader();
  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;

  [[nodiscard]] bool is_checkpoint() const { return is_checkpoint_; }
  /// The path, for messages.
  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] const Index& index() const { return index_; }

  /// Null if there is no such tensor.
  [[nodiscard]] const TensorType* type_of(const std::string& section,
                                          const std::string& name) const;

  /// Makes sure that `read` will succeed: it compares names, shapes, dtypes and checksums. With
  /// `convert`, a floating-point tensor may be stored in another such type. The pieces may be on
  /// the meta device.
  void check(const std::vector<Piece>& pieces, bool convert);
  /// Throws if the index of a checkpoint has changed since the save. Call it after the other
  /// checks, which can say what has changed.
  void check_index() const;
  /// Writes into pieces that passed the check.
  void read(const std::vector<Piece>& pieces);
  /// The same, but if `runtime` has a disk, a tensor that is one unbroken range of a file takes
  /// that for its disk copy. It is then read as it is needed, and never written.
  void read_or_refer(const std::vector<Piece>& pieces, RuntimeCore& runtime);
  /// Whether reading a piece that passed the check would change nothing.
  bool has_same_bytes(const Piece& piece);
  /// Fills a flat CPU tensor of the stored type with checked elements, from `first` on.
  void read_items(const std::string& section, const std::string& name, std::int64_t first,
                  const at::Tensor& items) {
    read_range(*find({section, {name}}).at(0), first, items);
  }

 private:
  struct OpenFile {
    File file;
    std::map<std::string, FileEntry> entries;
  };

  void add_plain_file(const std::string& name);
  const OpenFile& open(const std::string& name);
  /// What is stored under any of the names of `piece`.
  [[nodiscard]] std::vector<const StoredTensor*> find(const Piece& piece) const;
  void check_type(const Piece& piece, const TensorType& stored, bool convert) const;
  void check_part(const StoredTensor& tensor, const StoredPart& part);
  void check_tie(const Piece& piece, const StoredTensor& first, const StoredTensor& second);
  std::string checksum_of(const StoredTensor& tensor, const StoredPart& part);
  bool refer_to_file(const Piece& piece);
  void read_range(const StoredTensor& tensor, std::int64_t first, const at::Tensor& slice);

  std::string origin_;
  std::filesystem::path folder_;
  bool is_checkpoint_ = false;
  Index index_;
  /// They stay open, so that a save into the same folder cannot take them away after the check.
  std::map<std::string, OpenFile> files_;
  std::map<std::string, std::shared_ptr<DiskFile>> disk_files_;
  std::map<std::pair<std::string, std::string>, std::string> checksums_;
};

}  // namespace twinmem::detail

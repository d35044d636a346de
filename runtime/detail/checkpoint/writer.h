#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <twinmem/runtime/detail/checkpoint/format.h>
#include <twinmem/runtime/detail/checkpoint/piece.h>

namespace twinmem::detail {

/// One save into a folder. Its files get names that no other save has, and the renaming of the
/// index makes them the checkpoint, so at every moment the folder holds one whole checkpoint.
///
/// One process makes the writer. Each rank then calls `write` with its id, and that process
/// commits.
class CheckpointWriter {
 public:
  /// Creates the folder, and waits for any other save into it.
  explicit CheckpointWriter(std::filesystem::path folder);
  /// Removes the files of this save unless it was committed.
  ~CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  [[nodiscard]] const std::string& id() const { return id_; }
  /// Writes a file for each section of `pieces`, and returns this rank's part of the index.
  static Index write(const std::filesystem::path& folder, const std::string& id, int rank,
                     const std::vector<Piece>& pieces);
  /// Takes the index of all ranks' files. It removes the files of earlier saves.
  void commit(Index index);

 private:
  void remove_files(bool own) const;

  std::filesystem::path folder_;
  std::string id_;
  std::optional<File> locked_folder_;
  bool committed_ = false;
};

}  // namespace twinmem::detail

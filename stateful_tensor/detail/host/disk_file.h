#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <twinmem/stateful_tensor/detail/host/ranges.h>
#include <twinmem/stateful_tensor/size.h>

namespace twinmem::detail {

/// The unit of reading, writing and verifying.
inline constexpr std::int64_t kDiskPieceBytes = std::int64_t{1} << 20;

/// A file that holds tensors: a spill file, or a safetensors file of the user's. It is read and
/// written past the page cache where the file system allows that. Any thread may call it, with no
/// Lock. A failure is a DiskError.
class DiskFile {
 public:
  /// Makes a spill file, which has no name, so that nothing outlasts the process. A fraction is of
  /// the folder's free space. A folder that cannot be used is an InvalidArgumentError.
  static std::shared_ptr<DiskFile> create(const std::filesystem::path& folder,
                                          const std::optional<Size>& limit);
  /// Opens the file of `descriptor` again, to read it. `path` is for messages.
  static std::shared_ptr<DiskFile> reopen(int descriptor, const std::filesystem::path& path);
  ~DiskFile();
  DiskFile(const DiskFile&) = delete;
  DiskFile& operator=(const DiskFile&) = delete;

  /// These two take at most a piece. They return the checksum of the bytes, which is never zero.
  std::uint64_t read(std::int64_t offset, char* data, std::int64_t bytes) const;
  std::uint64_t write(std::int64_t offset, const char* data, std::int64_t bytes) const;
  /// Whether this is the user's file, and it was written since it was opened.
  [[nodiscard]] bool changed() const;
  void check_unchanged() const;
  [[noreturn]] void fail_damaged() const;

  /// The offset of room for `bytes` in a spill file, if it has any.
  std::optional<std::int64_t> take(std::int64_t bytes);
  void give_back(std::int64_t offset);

  /// The whole file as memory that can only be read.
  [[nodiscard]] char* view() const { return view_; }
  /// Part of the file as memory whose changes stay in this process.
  [[nodiscard]] std::shared_ptr<char> map_privately(std::int64_t offset, std::int64_t bytes) const;

  [[nodiscard]] bool is_spill() const { return is_spill_; }
  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] bool in_ram() const;
  /// For a spill file, its folder.
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::int64_t limit_bytes() const { return size_bytes_; }
  [[nodiscard]] std::int64_t used_bytes() const { return used_bytes_; }
  /// All that a spill file could hold, by its limit and the free space.
  [[nodiscard]] std::int64_t capacity_bytes() const;

  /// For tests. It is asked before each read or write, and may answer with an error number.
  static std::function<int(bool write)> fault;

 private:
  struct NoTag {
    void merge(const NoTag& /*other*/) {}
  };

  DiskFile(int descriptor, std::string path, bool is_spill);
  void map(std::int64_t bytes);
  [[noreturn]] void fail_io(bool write, const std::string& cause) const;

  int descriptor_;
  std::string path_;
  bool is_spill_;
  bool direct_;
  std::int64_t size_bytes_ = 0;
  std::int64_t modified_nanoseconds_ = 0;
  char* view_ = nullptr;
  std::mutex mutex_;
  Ranges<NoTag> ranges_;
  std::atomic<std::int64_t> used_bytes_{0};
};

/// The bytes of one block in a file, with a checksum for each piece. Those of the user's file are
/// learnt at the first read. Reads and writes need no Lock.
class DiskCopy {
 public:
  /// In a spill file, it owns the room at `offset`, and has no values yet.
  DiskCopy(std::shared_ptr<DiskFile> file, std::int64_t offset, std::int64_t bytes);
  ~DiskCopy();
  DiskCopy(const DiskCopy&) = delete;
  DiskCopy& operator=(const DiskCopy&) = delete;

  [[nodiscard]] std::int64_t piece_count() const { return std::ssize(checksums_); }
  /// For these two, `whole` is the memory of the whole block.
  void read_piece(std::int64_t piece, char* whole);
  void write_piece(std::int64_t piece, const char* whole);
  /// Reads any range, on this thread.
  void read(std::int64_t begin, char* data, std::int64_t bytes);

  [[nodiscard]] const DiskFile& file() const { return *file_; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// See `DiskFile::view`.
  [[nodiscard]] char* view() const { return file_->view() + offset_; }

  /// Whether the file has the values. These two need the Lock.
  [[nodiscard]] bool written() const { return written_; }
  void mark_written() { written_ = true; }

 private:
  [[nodiscard]] std::int64_t piece_bytes(std::int64_t piece) const;
  void read_checked(std::int64_t piece, char* data);

  std::shared_ptr<DiskFile> file_;
  std::int64_t offset_;
  std::int64_t bytes_;
  bool written_;
  /// Zero while unknown.
  std::vector<std::atomic<std::uint64_t>> checksums_;
};

}  // namespace twinmem::detail

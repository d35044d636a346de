#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>

namespace twinmem::detail {

/// An open file or folder. A failure to read throws InvalidArgumentError, and one to write Error.
class File {
 public:
  static File open(const std::filesystem::path& path);
  /// The file must not exist yet.
  static File create(const std::filesystem::path& path);

  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~File();

  [[nodiscard]] std::int64_t size() const;
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;
  void append(const void* data, std::int64_t bytes);
  /// Returns once what was written is on the disk.
  void sync();
  void rename(const std::filesystem::path& path);
  /// Waits for an advisory lock, which lasts until the file is closed. A forked child does not keep
  /// it alive. Some file systems have no locks.
  void lock() const;
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// For tests. It is asked before each change to the disk, and may answer with an error number.
  static std::function<int()> fault;

 private:
  File(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace twinmem::detail

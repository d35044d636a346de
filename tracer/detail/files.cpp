#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/size.h>
#include <twinmem/tracer/detail/files.h>

namespace twinmem::detail {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path, std::int64_t most_bytes) {
  constexpr std::int64_t kPieceBytes = 1 << 16;
  const auto check_size = [&](std::uintmax_t bytes) {
    if (std::cmp_less_equal(bytes, most_bytes)) return;
    fail<InvalidArgumentError>("it is larger than the limit of ", format_bytes(most_bytes));
  };
  std::error_code error;
  if (fs::is_directory(path, error)) fail<InvalidArgumentError>("it is a folder");
  std::string content;
  if (const std::uintmax_t bytes = fs::file_size(path, error); !error) {
    check_size(bytes);
    content.reserve(bytes + kPieceBytes);
  }
  std::ifstream file(path, std::ios::binary);
  while (file) {
    const std::size_t start = content.size();
    content.resize(start + kPieceBytes);
    file.read(&content[start], kPieceBytes);
    content.resize(start + file.gcount());
    check_size(content.size());
  }
  if (!file.eof()) fail<InvalidArgumentError>(std::generic_category().message(errno));
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  std::error_code error;
  // A link is followed, and a pipe or a terminal is written as it is.
  const bool special = fs::is_other(path, error);
  const fs::path target = fs::is_regular_file(path, error) ? fs::canonical(path, error) : path;
  const fs::path draft = special ? target : fs::path(text(target.string(), ".", getpid(), ".tmp"));
  std::ofstream file(draft, std::ios::binary);
  file << content;
  file.close();
  error.assign(file ? 0 : errno, std::generic_category());
  if (file && !special) fs::rename(draft, target, error);
  if (file && !error) return;
  const std::string cause = error.message();
  if (!special) fs::remove(draft, error);
  fail<Error>("cannot write ", path.string(), ": ", cause);
}

}  // namespace twinmem::detail

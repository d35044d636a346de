#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include <twinmem/stateful_tensor/detail/fail.h>
#include <twinmem/tracer/detail/files.h>

namespace twinmem::detail {

namespace fs = std::filesystem;

void write_file(const fs::path& path, std::string_view content) {
  std::error_code error;
  // A link is followed, and a pipe or a terminal is written as it is.
  const bool special = fs::is_other(path, error);
  const fs::path target = fs::is_regular_file(path, error) ? fs::canonical(path, error) : path;
  const fs::path draft = special ? target : fs::path(text(target.string(), ".", getpid(), ".tmp"));
  std::ofstream file(draft, std::ios::binary);
  file.write(content.data(), std::ssize(content));
  file.close();
  error.assign(file ? 0 : errno, std::generic_category());
  if (file && !special) fs::rename(draft, target, error);
  if (file && !error) return;
  const std::string cause = error.message();
  if (!special) fs::remove(draft, error);
  fail<Error>("cannot write ", path.string(), ": ", cause);
}

}  // namespace twinmem::detail

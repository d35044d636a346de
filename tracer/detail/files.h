#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace twinmem::detail {

/// Reads a whole file or pipe. Throws InvalidArgumentError with the bare cause, without the path.
std::string read_file(const std::filesystem::path& path, std::int64_t most_bytes);

/// Writes a whole file, or throws Error and leaves what was at `path` as it was.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace twinmem::detail

#pragma once

#include <filesystem>
#include <string_view>

namespace twinmem::detail {

/// Writes a whole file, or throws Error and leaves what was at `path` as it was.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace twinmem::detail

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include <twinmem/runtime/detail/measuring/disk_probe.h>
#include <twinmem/stateful_tensor/detail/host/disk_queue.h>

namespace twinmem::detail {

DiskRates measure_disk(const std::filesystem::path& folder, std::int64_t bytes) {
  const std::shared_ptr<DiskFile> file = DiskFile::create(folder, std::nullopt);
  DiskRates rates{file->capacity_bytes(), file->direct(), file->in_ram()};
  bytes = std::min(bytes, rates.free_bytes / 2) / kDiskPieceBytes * kDiskPieceBytes;
  if (bytes <= 0) return rates;
  // Some drives and file systems compress, so zeros would flatter them.
  std::vector<std::uint64_t> values(bytes / sizeof(std::uint64_t));
  std::ranges::generate(values, std::mt19937_64(std::random_device()()));
  DiskCopy copy(file, file->take(bytes).value_or(0), bytes);
  DiskQueue queue;
  const auto rate_of = [&](bool write) {
    const auto job = std::make_shared<DiskJob>(copy, reinterpret_cast<char*>(values.data()), write);
    const auto start = std::chrono::steady_clock::now();
    queue.start(job);
    job->wait();
    if (job->error()) std::rethrow_exception(job->error());
    return static_cast<double>(bytes) /
           std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  rates.write_bytes_per_second = rate_of(true);
  rates.read_bytes_per_second = rate_of(false);
  return rates;
}

}  // namespace twinmem::detail

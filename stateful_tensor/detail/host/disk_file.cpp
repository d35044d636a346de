#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include <absl/hash/hash.h>
#include <absl/strings/string_view.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/host/disk_file.h>

namespace twinmem::detail {
namespace {

/// O_DIRECT wants addresses, offsets and lengths that are multiples of this.
constexpr std::int64_t kSectorBytes = 4096;
/// The whole file has addresses, and a shared file system may be larger than the address space.
constexpr std::int64_t kMostSpillBytes = std::int64_t{4} << 40;

/// Tensors lie anywhere in a safetensors file and in the arena, so each piece passes through this.
char* aligned_piece() {
  struct alignas(kSectorBytes) Aligned {
    std::array<char, kDiskPieceBytes + kSectorBytes> bytes;
  };
  thread_local const auto aligned = std::make_unique<Aligned>();
  return aligned->bytes.data();
}

/// It may differ between processes, and no checksum outlasts its process.
std::uint64_t hash_of_piece(const char* data, std::int64_t bytes) {
  return absl::Hash<absl::string_view>()({data, static_cast<std::size_t>(bytes)}) | 1U;
}

std::string cause_of_errno(int number = errno) {
  return std::generic_category().message(number);
}

std::int64_t free_disk_bytes(int descriptor) {
  struct statfs system{};
  if (fstatfs(descriptor, &system) != 0) return 0;
  return static_cast<std::int64_t>(system.f_bavail * system.f_bsize);
}

/// The size, and the time of the last write.
std::pair<std::int64_t, std::int64_t> stamp_of(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return {};
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

}  // namespace

std::function<int(bool)> DiskFile::fault;

DiskFile::DiskFile(int descriptor, std::string path, bool is_spill)
    : descriptor_(descriptor),
      path_(std::move(path)),
      is_spill_(is_spill),
      direct_(fcntl(descriptor, F_SETFL, O_DIRECT) == 0) {}

DiskFile::~DiskFile() {
  if (view_ != nullptr) munmap(view_, size_bytes_);
  close(descriptor_);
}

std::shared_ptr<DiskFile> DiskFile::create(const std::filesystem::path& folder,
                                           const std::optional<Size>& limit) {
  std::string name = (folder / "twinmem-spill-XXXXXX").string();
  const int descriptor = folder.empty() ? -1 : mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) {
    fail<InvalidArgumentError>("disk must be a folder that this user can write to, but \"",
                               folder.string(),
                               "\" is not: ", cause_of_errno(folder.empty() ? ENOENT : errno));
  }
  unlink(name.c_str());
  std::shared_ptr<DiskFile> file(new DiskFile(descriptor, folder.string(), true));
  const std::int64_t free_bytes = free_disk_bytes(descriptor);
  const std::int64_t bytes =
      std::min(limit ? limit->bytes_of(free_bytes) : free_bytes, kMostSpillBytes);
  file->map(bytes / kSectorBytes * kSectorBytes);
  file->ranges_.add_region(0, file->size_bytes_);
  return file;
}

std::shared_ptr<DiskFile> DiskFile::reopen(int descriptor, const std::filesystem::path& path) {
  const int own = open(text("/proc/self/fd/", descriptor).c_str(), O_RDONLY | O_CLOEXEC);
  if (own < 0) {
    const std::string cause = cause_of_errno();
    fail<DiskError>("cannot open ", path.string(), " again: ", cause);
  }
  std::shared_ptr<DiskFile> file(new DiskFile(own, path.string(), false));
  const auto [bytes, modified] = stamp_of(own);
  file->modified_nanoseconds_ = modified;
  file->map(bytes);
  return file;
}

void DiskFile::map(std::int64_t bytes) {
  if (bytes == 0) return;
  void* view = mmap(nullptr, bytes, PROT_READ, MAP_SHARED | MAP_NORESERVE, descriptor_, 0);
  if (view == MAP_FAILED) {
    const std::string cause = cause_of_errno();
    fail<DiskError>("cannot map ", format_bytes(bytes), " of ", path_, ": ", cause);
  }
  view_ = static_cast<char*>(view);
  size_bytes_ = bytes;
}

std::shared_ptr<char> DiskFile::map_privately(std::int64_t offset, std::int64_t bytes) const {
  const std::int64_t lead = offset % sysconf(_SC_PAGESIZE);
  void* start = mmap(nullptr, lead + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                     descriptor_, offset - lead);
  if (start == MAP_FAILED) fail_io(false, cause_of_errno());
  return {static_cast<char*>(start) + lead, [=](char* /*data*/) { munmap(start, lead + bytes); }};
}

bool DiskFile::in_ram() const {
  struct statfs system{};
  return fstatfs(descriptor_, &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

std::int64_t DiskFile::capacity_bytes() const {
  return std::min(size_bytes_, stamp_of(descriptor_).first + free_disk_bytes(descriptor_));
}

std::optional<std::int64_t> DiskFile::take(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const std::optional<std::int64_t> offset = ranges_.take(round_up(bytes, kSectorBytes));
  if (offset) used_bytes_ += ranges_.at(*offset).bytes;
  return offset;
}

void DiskFile::give_back(std::int64_t offset) {
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= ranges_.at(offset).bytes;
  ranges_.give_back(offset);
}

void DiskFile::fail_io(bool write, const std::string& cause) const {
  fail<DiskError>("cannot ", write ? "write to " : "read ", is_spill_ ? "the spill file in " : "",
                  path_, ": ", cause,
                  write ? text(". It holds ", format_bytes(used_bytes_),
                               ". Nothing is lost: free some space there, and try again")
                        : "");
}

void DiskFile::fail_damaged() const {
  check_unchanged();
  fail_io(false, "what came back differs from what was there before");
}

bool DiskFile::changed() const {
  return !is_spill_ && stamp_of(descriptor_) != std::pair(size_bytes_, modified_nanoseconds_);
}

void DiskFile::check_unchanged() const {
  if (!changed()) return;
  fail<DiskError>(path_, " has changed, but weights are still read from it. Leave the files of ",
                  "weights= as they are until close(), or replace them by renaming others");
}

std::uint64_t DiskFile::read(std::int64_t offset, char* data, std::int64_t bytes) const {
  if (const int number = fault ? fault(false) : 0) fail_io(false, cause_of_errno(number));
  char* aligned = aligned_piece();
  const std::int64_t lead = offset % kSectorBytes;
  const std::int64_t whole = round_up(lead + bytes, kSectorBytes);
  for (std::int64_t done = 0; done < lead + bytes;) {
    const ssize_t count = pread(descriptor_, aligned + done, whole - done, offset - lead + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      const std::string cause = count < 0 ? cause_of_errno() : "the file ends too soon";
      check_unchanged();
      fail_io(false, cause);
    }
    done += count;
  }
  std::memcpy(data, aligned + lead, bytes);
  return hash_of_piece(aligned + lead, bytes);
}

std::uint64_t DiskFile::write(std::int64_t offset, const char* data, std::int64_t bytes) const {
  if (const int number = fault ? fault(true) : 0) fail_io(true, cause_of_errno(number));
  char* aligned = aligned_piece();
  const std::int64_t whole = round_up(bytes, kSectorBytes);
  std::memcpy(aligned, data, bytes);
  std::memset(aligned + bytes, 0, whole - bytes);
  for (std::int64_t done = 0; done < whole;) {
    const ssize_t count = pwrite(descriptor_, aligned + done, whole - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_io(true, cause_of_errno(count < 0 ? errno : ENOSPC));
    done += count;
  }
  return hash_of_piece(aligned, bytes);
}

DiskCopy::DiskCopy(std::shared_ptr<DiskFile> file, std::int64_t offset, std::int64_t bytes)
    : file_(std::move(file)),
      offset_(offset),
      bytes_(bytes),
      written_(!file_->is_spill()),
      checksums_(divide_up(bytes, kDiskPieceBytes)) {}

DiskCopy::~DiskCopy() {
  if (file_->is_spill()) file_->give_back(offset_);
}

std::int64_t DiskCopy::piece_bytes(std::int64_t piece) const {
  return std::min(kDiskPieceBytes, bytes_ - piece * kDiskPieceBytes);
}

void DiskCopy::read_checked(std::int64_t piece, char* data) {
  const std::uint64_t found =
      file_->read(offset_ + piece * kDiskPieceBytes, data, piece_bytes(piece));
  if (checksums_[piece] == 0) {
    file_->check_unchanged();
    checksums_[piece] = found;
  }
  if (checksums_[piece] != found) file_->fail_damaged();
}

void DiskCopy::read_piece(std::int64_t piece, char* whole) {
  read_checked(piece, whole + piece * kDiskPieceBytes);
}

void DiskCopy::write_piece(std::int64_t piece, const char* whole) {
  const std::int64_t begin = piece * kDiskPieceBytes;
  checksums_[piece] = file_->write(offset_ + begin, whole + begin, piece_bytes(piece));
}

void DiskCopy::read(std::int64_t begin, char* data, std::int64_t bytes) {
  std::vector<char> partly_wanted;
  for (const std::int64_t end = begin + bytes; begin < end;) {
    const std::int64_t piece = begin / kDiskPieceBytes;
    const std::int64_t lead = begin % kDiskPieceBytes;
    const std::int64_t length = std::min(piece_bytes(piece) - lead, end - begin);
    if (length == piece_bytes(piece)) {
      read_checked(piece, data);
    } else {
      partly_wanted.resize(piece_bytes(piece));
      read_checked(piece, partly_wanted.data());
      std::memcpy(data, partly_wanted.data() + lead, length);
    }
    data += length;
    begin += length;
  }
}

}  // namespace twinmem::detail

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <mutex>
#include <set>
#include <system_error>

#include <twinmem/runtime/detail/checkpoint/file.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>

namespace twinmem::detail {
namespace {

namespace fs = std::filesystem;

/// The descriptors that hold or await a lock. A lock lasts as long as any copy of its descriptor,
/// so a forked child closes its copies.
struct Locked {
  std::mutex mutex;
  std::set<int> descriptors;

  static Locked& all() {
    static Locked* const instance = [] {
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                     [] {
                       for (const int descriptor : std::exchange(all().descriptors, {}))
                         close(descriptor);
                       all().mutex.unlock();
                     });
      return new Locked;
    }();
    return *instance;
  }
};

template <typename Call>
auto uninterrupted(Call call) {
  Lock::check_not_held();
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <typename Call>
auto reading(const fs::path& path, Call call) {
  const auto result = uninterrupted(call);
  if (result >= 0) return result;
  const std::string cause = std::generic_category().message(errno);
  fail<InvalidArgumentError>("cannot read ", path.string(), ": ", cause);
}

template <typename Call>
auto writing(const fs::path& path, Call call) {
  int error = File::fault ? File::fault() : 0;
  if (error == 0) {
    const auto result = uninterrupted(call);
    if (result >= 0) return result;
    error = errno;
  }
  fail<Error>("cannot write ", path.string(), ": ", std::generic_category().message(error));
}

}  // namespace

std::function<int()> File::fault;

File File::open(const fs::path& path) {
  // Without O_NONBLOCK, a pipe in the place of a file would wait for a writer.
  return {path,
          reading(path, [&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); })};
}

File File::create(const fs::path& path) {
  return {path, writing(path, [&] {
            return ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
          })};
}

File::~File() {
  if (descriptor_ < 0) return;
  const std::scoped_lock lock(Locked::all().mutex);
  // A child that was forked just before `lock` still has a copy.
  if (Locked::all().descriptors.erase(descriptor_) > 0) flock(descriptor_, LOCK_UN);
  close(descriptor_);
}

std::int64_t File::size() const {
  struct stat status{};
  reading(path_, [&] { return fstat(descriptor_, &status); });
  return status.st_size;
}

void File::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const std::int64_t got = reading(path_, [&] {
      return pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    });
    if (got == 0) fail<InvalidArgumentError>(path_.string(), " is cut short");
    done += got;
  }
}

std::string File::read(std::int64_t offset, std::int64_t bytes) const {
  std::string content(bytes, '\0');
  read(offset, content.data(), bytes);
  return content;
}

void File::append(const void* data, std::int64_t bytes) {
  for (std::int64_t done = 0; done < bytes;) {
    done += writing(path_, [&] {
      return write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    });
  }
}

void File::sync() {
  // Some file systems cannot sync a folder.
  writing(path_, [&] { return fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
}

void File::rename(const fs::path& path) {
  writing(path, [&] { return std::rename(path_.c_str(), path.c_str()); });
  path_ = path;
}

void File::lock() const {
  {
    const std::scoped_lock lock(Locked::all().mutex);
    Locked::all().descriptors.insert(descriptor_);
  }
  uninterrupted([&] { return flock(descriptor_, LOCK_EX); });
}

}  // namespace twinmem::detail

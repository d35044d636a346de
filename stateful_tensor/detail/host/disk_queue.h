#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>

#include <twinmem/stateful_tensor/detail/base/worker.h>
#include <twinmem/stateful_tensor/detail/host/disk_file.h>

namespace twinmem::detail {

/// One read or write of a whole copy. Its maker keeps the copy and the memory until it is done.
class DiskJob {
 public:
  DiskJob(DiskCopy& copy, char* data, bool writes)
      : copy_(copy), data_(data), writes_(writes), pieces_left_(copy.piece_count()) {}

  [[nodiscard]] bool writes() const { return writes_; }
  [[nodiscard]] bool done() const { return pieces_left_ == 0; }
  void wait() const;
  /// Skips the pieces that have not begun. The result is then of no use.
  void cancel() { cancelled_ = true; }
  /// Once it is done: what went wrong, or null.
  [[nodiscard]] std::exception_ptr error() const { return error_; }

 private:
  friend class DiskQueue;
  void run(std::int64_t piece);

  DiskCopy& copy_;
  char* data_;
  bool writes_;
  std::atomic<std::int64_t> pieces_left_;
  std::atomic<bool> cancelled_{false};
  std::exception_ptr error_;
};

/// Runs reads in order, and writes in order, each spread over several threads. Neither it nor its
/// threads take the Lock, and any thread may call it.
class DiskQueue {
 public:
  DiskQueue() = default;
  /// A thread that has posted the last piece of a job may still be in `start`.
  ~DiskQueue() { const std::scoped_lock lock(posting_); }
  DiskQueue(const DiskQueue&) = delete;
  DiskQueue& operator=(const DiskQueue&) = delete;

  void start(const std::shared_ptr<DiskJob>& job) noexcept;
  /// How long there was work since the last call.
  double take_busy_seconds();

 private:
  static constexpr std::size_t kThreadsEachWay = 8;

  void add_waiting(std::int64_t pieces);

  std::mutex timing_;
  std::int64_t waiting_pieces_ = 0;
  std::chrono::steady_clock::time_point last_change_;
  double busy_seconds_ = 0;
  std::mutex posting_;
  std::size_t next_thread_ = 0;
  std::array<Worker, kThreadsEachWay> readers_;
  std::array<Worker, kThreadsEachWay> writers_;
};

}  // namespace twinmem::detail

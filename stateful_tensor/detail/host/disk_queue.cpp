#include <utility>

#include <twinmem/stateful_tensor/detail/host/disk_queue.h>

namespace twinmem::detail {

void DiskJob::wait() const {
  for (std::int64_t left = pieces_left_; left > 0; left = pieces_left_) pieces_left_.wait(left);
}

void DiskJob::run(std::int64_t piece) {
  try {
    if (!cancelled_) writes_ ? copy_.write_piece(piece, data_) : copy_.read_piece(piece, data_);
  } catch (const std::exception&) {
    if (!cancelled_.exchange(true)) error_ = std::current_exception();
  }
  if (--pieces_left_ == 0) pieces_left_.notify_all();
}

void DiskQueue::add_waiting(std::int64_t pieces) {
  const std::scoped_lock lock(timing_);
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> since = now - std::exchange(last_change_, now);
  if (waiting_pieces_ > 0) busy_seconds_ += since.count();
  waiting_pieces_ += pieces;
}

double DiskQueue::take_busy_seconds() {
  add_waiting(0);
  const std::scoped_lock lock(timing_);
  return std::exchange(busy_seconds_, 0);
}

void DiskQueue::start(const std::shared_ptr<DiskJob>& job) noexcept {
  const std::int64_t count = job->copy_.piece_count();
  add_waiting(count);
  const std::scoped_lock lock(posting_);
  auto& threads = job->writes() ? writers_ : readers_;
  for (std::int64_t piece = 0; piece < count; ++piece) {
    threads.at(next_thread_++ % kThreadsEachWay).post([this, job, piece] {
      job->run(piece);
      add_waiting(-1);
    });
  }
}

}  // namespace twinmem::detail

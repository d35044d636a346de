#include <tuple>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/worker.h>

namespace twinmem::detail {

Worker::~Worker() {
  if (!queue_) return;
  if (in_forked_child()) {
    // The thread exists only in the parent.
    std::ignore = queue_.release();
    return;
  }
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closing = true;
  }
  queue_->changed.notify_one();
  queue_->thread.join();
}

void Worker::post(std::function<void()> job) {
  if (!queue_) {
    auto queue = std::make_unique<Queue>();
    queue->thread = std::thread(&Queue::serve, queue.get());
    queue_ = std::move(queue);
  }
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->jobs.push_back(std::move(job));
  }
  queue_->changed.notify_one();
}

void Worker::Queue::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [this] { return closing || !jobs.empty(); });
    if (jobs.empty()) return;
    auto job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
  }
}

}  // namespace twinmem::detail

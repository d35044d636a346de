#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace twinmem::detail {

/// A thread that runs jobs in order. It starts with the first job, and finishes all before it ends.
class Worker {
 public:
  Worker() = default;
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// `job` must not throw.
  void post(std::function<void()> job);

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    bool closing = false;
    std::thread thread;

    void serve();
  };

  std::unique_ptr<Queue> queue_;
};

}  // namespace twinmem::detail

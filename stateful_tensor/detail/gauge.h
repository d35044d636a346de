#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include <twinmem/stateful_tensor/detail/base/mutex.h>

namespace twinmem::detail {

/// Something that can give device memory back when an allocation finds none.
class Reclaimer {
 public:
  virtual ~Reclaimer() = default;
  [[nodiscard]] virtual std::int64_t reclaimable_bytes() const = 0;
  /// Tries to free `bytes`, and returns how much it freed.
  virtual std::int64_t reclaim(std::int64_t bytes) = 0;
  [[nodiscard]] virtual bool prefetching() const = 0;
  /// What holds the memory, and what would make room for a request that has failed.
  [[nodiscard]] virtual std::string explain(std::int64_t asked_bytes) const = 0;
};

/// Stands between a device's allocator and the managers: it hears of every allocation, and is asked
/// for room when one would fail. So peaks are exact and PyTorch's own peak counter is left alone.
class Gauge {
 public:
  /// Follows the peak of allocated bytes while it lives.
  class Watch {
   public:
    explicit Watch(Gauge& gauge);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_.load(); }
    void restart(std::int64_t allocated_bytes) {
      peak_bytes_.store(allocated_bytes, std::memory_order_relaxed);
    }

   private:
    friend Gauge;
    Gauge& gauge_;
    std::atomic<std::int64_t> peak_bytes_{0};
  };

  /// False while nobody listens, so that the allocator can skip its reports.
  [[nodiscard]] bool watched() const { return watched_; }
  void report(std::int64_t allocated_bytes);
  /// Returns whether anything was freed.
  bool reclaim(std::int64_t bytes);
  /// Whether this thread allocates for a prefetch, which had better fail than cost time.
  [[nodiscard]] bool prefetching() const;
  /// See `Reclaimer::explain`. It is empty if no manager is open.
  [[nodiscard]] std::string explain(std::int64_t asked_bytes) const;

  // These need the Lock.
  void add(Reclaimer* reclaimer) { reclaimers_.push_back(reclaimer); }
  void remove(Reclaimer* reclaimer) { std::erase(reclaimers_, reclaimer); }
  [[nodiscard]] std::int64_t reclaimable_bytes(const Reclaimer* except) const;

 private:
  Mutex mutex_;
  std::vector<Watch*> watches_;
  std::atomic<bool> watched_{false};
  std::vector<Reclaimer*> reclaimers_;
};

}  // namespace twinmem::detail

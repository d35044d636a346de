#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include <twinmem/stateful_tensor/detail/backend.h>

namespace twinmem::detail {

/// A point in one stream's order. The default one has always passed.
struct Fence {
  Stream stream = Stream::Compute;
  std::int64_t number = 0;
};

class Streams;

/// Times stretches of a stream without waiting for them. Calls need the Lock.
class Stopwatch {
 public:
  Stopwatch(Streams& streams, Stream stream) : streams_(streams), stream_(stream) {}
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  void start();
  /// Does nothing unless started.
  void stop();
  /// Reads the laps that have finished, or with `wait` all. Returns whether none is left.
  bool collect(bool wait);
  /// The collected laps, in order. The caller may take them away.
  [[nodiscard]] std::vector<double>& lap_seconds() { return lap_seconds_; }
  [[nodiscard]] std::size_t pending_laps() const { return pending_.size(); }

 private:
  Streams& streams_;
  Stream stream_;
  Event started_ = nullptr;
  std::deque<std::pair<Event, Event>> pending_;
  std::vector<double> lap_seconds_;
};

/// Orders work across a device's streams. Each stream is first in, first out, so a fence is just a
/// number, and waiting for one makes waits for all earlier ones needless. Calls need the Lock.
class Streams {
 public:
  explicit Streams(Backend& backend);
  ~Streams();
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  /// Queues a copy behind all compute work so far, and returns the fence at its end.
  Fence copy(Stream stream, void* to, const void* from, std::int64_t bytes);
  /// The same for work on the CPU stream. It must not throw or take the Lock.
  Fence run_on_cpu(std::function<void()> work);
  /// Runs `work` once all `fences` have passed: now, or on the CPU stream. It does not follow the
  /// compute stream, and must not throw or take the Lock.
  void when_passed(std::span<const Fence> fences, std::function<void()> work);
  /// Asks the device, without waiting.
  bool has_passed(Fence fence);
  /// Holds one of our own streams until `fence`.
  void order(Stream stream, Fence fence);
  /// Holds the compute stream, not the caller, until `fence`. The wait is a lap of `stalls`.
  void wait(Fence fence, Stopwatch* stalls);
  /// These hold the caller.
  void synchronize(Fence fence);
  void synchronize();

  /// The link's rate, from recent copies. It is zero until one has finished.
  double bytes_per_second(Stream stream);
  /// Puts a seeded random pause before each copy and each use, to bring races out. Zero turns it
  /// off.
  void inject_delays(double most_seconds, std::uint64_t seed);
  void maybe_delay(Stream stream) {
    if (most_delay_seconds_ > 0) delay(stream);
  }

 private:
  friend Stopwatch;
  struct Lane {
    /// The events of the fences after `passed`.
    std::deque<Event> events;
    std::int64_t passed = 0;
    std::int64_t awaited_by_compute = 0;
    std::unique_ptr<Stopwatch> rate_laps;
    std::vector<std::int64_t> rate_bytes;
  };

  Lane& lane(Stream stream) { return lanes_.at(static_cast<std::size_t>(stream)); }
  void follow_compute(Stream stream);
  Fence mark(Stream stream);
  void pass_front(Lane& lane);
  Event record_new(Stream stream, bool timed);
  void delay(Stream stream);

  Backend& backend_;
  std::array<Lane, kStreamCount> lanes_;
  std::vector<Event> spare_;
  std::vector<Event> spare_timed_;
  double most_delay_seconds_ = 0;
  std::mt19937_64 random_{0};
};

}  // namespace twinmem::detail

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/streams.h>

namespace twinmem::detail {
namespace {

/// Bulk copies go in slices, so that a small copy of the user's can pass between two.
constexpr std::int64_t kCopySliceBytes = std::int64_t{32} << 20;
/// A lane recycles the events of finished fences once it has this many.
constexpr std::size_t kEventsBeforePolling = 64;
/// A lane times all of its first copies and then one in so many, and keeps the latest samples: the
/// rate falls when both directions and the CPU are at work.
constexpr std::ptrdiff_t kRateSamples = 64;
constexpr std::int64_t kCopiesPerRateSample = 7;
constexpr std::int64_t kLeastRateSampleBytes = 4096;

}  // namespace

Stopwatch::~Stopwatch() {
  if (started_ != nullptr) streams_.spare_timed_.push_back(started_);
  for (const auto& [start, stop] : pending_) {
    streams_.spare_timed_.insert(streams_.spare_timed_.end(), {start, stop});
  }
}

void Stopwatch::start() {
  if (started_ == nullptr) started_ = streams_.record_new(stream_, true);
}

void Stopwatch::stop() {
  if (started_ == nullptr) return;
  Event stopped = streams_.record_new(stream_, true);
  pending_.emplace_back(std::exchange(started_, nullptr), stopped);
}

bool Stopwatch::collect(bool wait) {
  Lock::check_held();
  Backend& backend = streams_.backend_;
  for (; !pending_.empty(); pending_.pop_front()) {
    const auto [start, stop] = pending_.front();
    if (!backend.done(stop)) {
      if (!wait) return false;
      backend.synchronize(stop);
    }
    lap_seconds_.push_back(backend.seconds_between(start, stop));
    streams_.spare_timed_.push_back(start);
    streams_.spare_timed_.push_back(stop);
  }
  return true;
}

Streams::Streams(Backend& backend) : backend_(backend) {
  for (std::size_t i = 0; i < kStreamCount; ++i) {
    lanes_.at(i).rate_laps = std::make_unique<Stopwatch>(*this, static_cast<Stream>(i));
  }
}

Streams::~Streams() {
  for (Lane& lane : lanes_) {
    lane.rate_laps.reset();
    for (Event event : lane.events) backend_.destroy_event(event);
  }
  for (Event event : spare_) backend_.destroy_event(event);
  for (Event event : spare_timed_) backend_.destroy_event(event);
}

Event Streams::record_new(Stream stream, bool timed) {
  Lock::check_held();
  auto& spare = timed ? spare_timed_ : spare_;
  if (spare.empty()) spare.push_back(backend_.create_event(timed));
  Event event = spare.back();
  backend_.record(event, stream);
  spare.pop_back();
  return event;
}

void Streams::pass_front(Lane& lane) {
  spare_.push_back(lane.events.front());
  lane.events.pop_front();
  ++lane.passed;
}

Fence Streams::mark(Stream stream) {
  Lane& own = lane(stream);
  while (own.events.size() >= kEventsBeforePolling && backend_.done(own.events.front())) {
    pass_front(own);
  }
  own.events.push_back(record_new(stream, false));
  return {stream, own.passed + std::ssize(own.events)};
}

void Streams::follow_compute(Stream stream) {
  // The event can be used again at once: a wait refers to the record before it.
  spare_.push_back(record_new(Stream::Compute, false));
  backend_.wait(stream, spare_.back());
  maybe_delay(stream);
}

Fence Streams::run_on_cpu(std::function<void()> work) {
  follow_compute(Stream::Cpu);
  backend_.run(Stream::Cpu, std::move(work));
  return mark(Stream::Cpu);
}

bool Streams::has_passed(Fence fence) {
  Lock::check_held();
  Lane& own = lane(fence.stream);
  while (own.passed < fence.number && backend_.done(own.events.front())) pass_front(own);
  return fence.number <= own.passed;
}

void Streams::when_passed(std::span<const Fence> fences, std::function<void()> work) {
  bool waits = false;
  for (const Fence fence : fences) {
    if (has_passed(fence)) continue;
    const Lane& other = lane(fence.stream);
    backend_.wait(Stream::Cpu, other.events[fence.number - other.passed - 1]);
    waits = true;
  }
  waits ? backend_.run(Stream::Cpu, std::move(work)) : work();
}

void Streams::order(Stream stream, Fence fence) {
  Lock::check_held();
  Lane& other = lane(fence.stream);
  // Whatever is queued next follows the compute stream, and so all that it has waited for.
  if (fence.stream == stream || fence.number <= std::max(other.passed, other.awaited_by_compute)) {
    return;
  }
  backend_.wait(stream, other.events[fence.number - other.passed - 1]);
}

Fence Streams::copy(Stream stream, void* to, const void* from, std::int64_t bytes) {
  follow_compute(stream);
  Lane& own = lane(stream);
  if (std::ssize(own.rate_bytes) >= 2 * kRateSamples) {
    own.rate_laps->collect(false);
    auto& laps = own.rate_laps->lap_seconds();
    const std::ptrdiff_t old = std::max<std::ptrdiff_t>(std::ssize(laps) - kRateSamples, 0);
    laps.erase(laps.begin(), laps.begin() + old);
    own.rate_bytes.erase(own.rate_bytes.begin(), own.rate_bytes.begin() + old);
  }
  const bool due = std::ssize(own.rate_bytes) < kRateSamples ||
                   (own.passed + std::ssize(own.events)) % kCopiesPerRateSample == 0;
  const bool sampled = due && bytes >= kLeastRateSampleBytes;
  if (sampled) own.rate_laps->start();
  try {
    for (std::int64_t offset = 0; offset < bytes; offset += kCopySliceBytes) {
      backend_.copy(stream, static_cast<char*>(to) + offset,
                    static_cast<const char*>(from) + offset,
                    std::min(kCopySliceBytes, bytes - offset));
    }
  } catch (const std::exception&) {
    // The caller will free the buffers, so the slices already queued must be over first.
    synchronize(mark(stream));
    throw;
  }
  if (sampled) {
    own.rate_laps->stop();
    own.rate_bytes.push_back(bytes);
  }
  return mark(stream);
}

void Streams::wait(Fence fence, Stopwatch* stalls) {
  Lock::check_held();
  Lane& other = lane(fence.stream);
  if (fence.number <= std::max(other.passed, other.awaited_by_compute)) return;
  if (stalls != nullptr) stalls->start();
  backend_.wait(Stream::Compute, other.events[fence.number - other.passed - 1]);
  other.awaited_by_compute = fence.number;
  if (stalls != nullptr) stalls->stop();
}

void Streams::synchronize(Fence fence) {
  Lock::check_held();
  Lane& own = lane(fence.stream);
  if (fence.number <= own.passed) return;
  backend_.synchronize(own.events[fence.number - own.passed - 1]);
  while (own.passed < fence.number) pass_front(own);
}

void Streams::synchronize() {
  for (std::size_t i = 0; i < kStreamCount; ++i) synchronize(mark(static_cast<Stream>(i)));
}

double Streams::bytes_per_second(Stream stream) {
  Lane& own = lane(stream);
  own.rate_laps->collect(false);
  const auto& laps = own.rate_laps->lap_seconds();
  const double seconds = std::accumulate(laps.begin(), laps.end(), 0.0);
  const auto first = own.rate_bytes.begin();
  return seconds > 0 ? std::accumulate(first, first + std::ssize(laps), 0.0) / seconds : 0;
}

void Streams::inject_delays(double most_seconds, std::uint64_t seed) {
  most_delay_seconds_ = most_seconds;
  random_.seed(seed);
}

void Streams::delay(Stream stream) {
  // Half of the pauses are left out, so that either side of a race gets to be the faster.
  const double seconds = std::uniform_real_distribution(-1.0, 1.0)(random_) * most_delay_seconds_;
  if (seconds <= 0) return;
  backend_.run(stream,
               [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

}  // namespace twinmem::detail

#include <chrono>
#include <cstring>
#include <latch>
#include <thread>

#include <c10/core/CPUAllocator.h>

#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/emulated/backend.h>

namespace twinmem::detail {
namespace {

using Time = std::chrono::steady_clock;

/// NaN in every floating type.
constexpr int kPoison = 0xFF;

/// One record of an event.
struct Mark {
  RaceChecker::Clock clock{};
  Time::time_point time;
  std::atomic<bool> reached{false};
};

std::shared_ptr<Mark>& latest_mark(Event event) {
  return *static_cast<std::shared_ptr<Mark>*>(event);
}

const std::shared_ptr<Mark>& mark_of(Event event) {
  if (!latest_mark(event)) fail<DeviceError>("an event was used before it was recorded");
  return latest_mark(event);
}

}  // namespace

EmulatedBackend::EmulatedBackend(std::int64_t total_bytes, double bytes_per_second)
    : total_bytes_(total_bytes),
      bytes_per_second_(bytes_per_second),
      pool_(std::make_shared<EmulatedPool>(gauge_, total_bytes)) {}

void EmulatedBackend::inject_fault(Fault fault, std::int64_t nth, bool lasting) {
  fault_ = fault;
  until_fault_ = nth;
  fault_lasts_ = lasting;
  fault_happened_ = false;
}

bool EmulatedBackend::faulty(Fault fault) {
  if (fault != fault_ || until_fault_ == 0 || --until_fault_ > 0) return false;
  if (fault_lasts_) until_fault_ = 1;
  fault_happened_ = true;
  return true;
}

bool EmulatedBackend::owns(const c10::DataPtr& data) const {
  return data.device().is_cpu() && pool_->owns(data.get());
}

c10::Allocator* EmulatedBackend::allocator() const {
  return c10::GetCPUAllocator();
}

DeviceMemory EmulatedBackend::allocate(std::int64_t bytes) {
  if (faulty(Fault::Allocate))
    fail<OutOfMemoryError>("an injected fault refused ", bytes, " bytes");
  c10::DataPtr data = pool_->allocate(bytes);
  std::memset(data.get(), kPoison, bytes);
  return track(std::move(data), bytes);
}

DeviceMemory EmulatedBackend::track(c10::DataPtr data, std::int64_t bytes) {
  // On a GPU, kernels that are still queued may be writing memory that the allocator hands out.
  races_.forget(data.get(), bytes);
  note_compute_access(data.get(), bytes, true);
  return {std::move(data), bytes};
}

void EmulatedBackend::release(DeviceMemory memory) {
  try {
    note_compute_access(memory.data.get(), memory.bytes, true);
  } catch (const DeviceError&) {
    // The copy that was not waited for must not run on freed memory.
    for (const Stream stream : {Stream::ToDevice, Stream::ToHost}) {
      std::latch over(1);
      run(stream, [&over] { over.count_down(); });
      over.wait();
    }
    throw;
  }
  races_.forget(memory.data.get(), memory.bytes);
  if (EmulatedPool::frees(memory.data)) std::memset(memory.data.get(), kPoison, memory.bytes);
}

bool EmulatedBackend::pin(void* /*data*/, std::int64_t /*bytes*/) {
  return !faulty(Fault::Pin);
}

void EmulatedBackend::unpin(void* data, std::int64_t bytes) {
  note_cpu_access(data, bytes, true);
  races_.forget(data, bytes);
}

Event EmulatedBackend::create_event(bool /*timed*/) {
  return new std::shared_ptr<Mark>;
}

void EmulatedBackend::destroy_event(Event event) noexcept {
  delete &latest_mark(event);
}

void EmulatedBackend::record(Event event, Stream stream) {
  auto mark = std::make_shared<Mark>();
  mark->clock = races_.now(stream);
  latest_mark(event) = mark;
  run(stream, [mark] {
    mark->time = Time::now();
    mark->reached = true;
    mark->reached.notify_all();
  });
}

void EmulatedBackend::wait(Stream stream, Event event) {
  const auto& mark = mark_of(event);
  // The checker goes by what it is told, so a wait that is kept from it need not become a real
  // race.
  if (!faulty(Fault::Wait)) races_.learn(stream, mark->clock);
  if (!mark->reached) run(stream, [mark] { mark->reached.wait(false); });
}

bool EmulatedBackend::done(Event event) {
  if (lagging_ || !mark_of(event)->reached) return false;
  block_until(event);
  return true;
}

void EmulatedBackend::block_until(Event event) {
  mark_of(event)->reached.wait(false);
  races_.learn(std::nullopt, mark_of(event)->clock);
}

double EmulatedBackend::seconds_between(Event start, Event stop) {
  if (!mark_of(start)->reached || !mark_of(stop)->reached) {
    fail<DeviceError>("an event was timed before it was reached");
  }
  return std::chrono::duration<double>(mark_of(stop)->time - mark_of(start)->time).count();
}

void EmulatedBackend::copy(Stream stream, void* to, const void* from, std::int64_t bytes) {
  if (faulty(Fault::Copy))
    fail<DeviceError>("an injected fault refused a copy of ", bytes, " bytes");
  races_.access(stream, from, bytes, false);
  races_.access(stream, to, bytes, true);
  const std::chrono::duration<double> duration(static_cast<double>(bytes) / bytes_per_second_);
  run(stream, [=] {
    const auto end = Time::now() + duration;
    std::memcpy(to, from, bytes);
    std::this_thread::sleep_until(end);
  });
}

void EmulatedBackend::run(Stream stream, std::function<void()> work) {
  if (in_forked_child()) fail<DeviceError>("a forked process cannot use its parent's device");
  if (stream == Stream::Compute) {
    work();
  } else {
    workers_.at(static_cast<std::size_t>(stream)).post(std::move(work));
  }
}

void EmulatedBackend::note_compute_access(const void* data, std::int64_t bytes, bool write) {
  races_.access(Stream::Compute, data, bytes, write);
}

void EmulatedBackend::note_cpu_access(const void* data, std::int64_t bytes, bool write) {
  races_.access(std::nullopt, data, bytes, write);
}

void EmulatedBackend::note_queued_cpu_access(const void* data, std::int64_t bytes, bool write) {
  // The access is announced just before its work is queued, which follows the compute stream.
  races_.learn(Stream::Cpu, races_.now(Stream::Compute));
  races_.access(Stream::Cpu, data, bytes, write);
}

}  // namespace twinmem::detail

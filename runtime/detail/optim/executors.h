#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <twinmem/runtime/detail/optim/slot.h>
#include <twinmem/runtime/detail/optim/step_control.h>

// The ways to carry a slot's pending update out. All give the same bits. Calls need the Lock.
namespace twinmem::detail {

/// What the CPU has done of one step's updates. Its thread adds to it.
struct CpuEffort {
  std::atomic<std::int64_t> elements{0};
  std::atomic<std::int64_t> nanoseconds{0};
};

/// An update in slices has this many on the device at once: one comes in while another is computed
/// and a third goes out.
inline constexpr std::int64_t kSlicesAtOnce = 3;
inline constexpr std::int64_t kMostSliceElements = std::int64_t{4} << 20;

/// The device memory that an update in slices needs at least, beside the weight and its gradient.
std::int64_t least_staging_bytes(const Slot& slot);

/// Launches the kernel as an ordinary use of the weight, the gradient and the state, so the plan
/// keeps the state resident or streams it. State that is too large to be on the device at once
/// stays on the host and passes through in slices. After a failure the call can be repeated.
void update_on_device(Slot& slot, const StepControl& control, std::uint32_t seed);

/// Runs an update that has found no memory, because the user wants to read, save or close. It may
/// pass host_limit, and uses the CPU if the device is full.
void rescue_update(Slot& slot, const StepControl& control, std::uint32_t seed);

/// Queues the update on the CPU stream, on host copies, and notes that in the pending update.
/// `decided` is the queued copy of `StepControl::decided`.
void update_on_cpu(Slot& slot, HostBuffer& decided, std::uint32_t seed,
                   std::shared_ptr<CpuEffort> effort = nullptr);

}  // namespace twinmem::detail

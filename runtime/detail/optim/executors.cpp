#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include <absl/cleanup/cleanup.h>
#include <c10/core/DeviceGuard.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/runtime/detail/optim/kernels/launch.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

constexpr std::int64_t kLeastSliceElements = 16;
/// Each part of a slice starts at a multiple of this, so that a kernel can use its widest loads.
constexpr std::int64_t kStagedAlignment = 16;

/// The job for a whole tensor, with the addresses that its storages show now.
UpdateJob job_for(const Slot& slot, const void* decided, std::uint32_t seed) {
  const at::Tensor& gradient = slot.pending->gradient;
  UpdateJob job{.weight = slot.values().data_ptr(),
                .gradient = gradient.data_ptr(),
                .count = slot.values().numel(),
                .weight_format = format_of(slot.values().scalar_type()),
                .gradient_format = format_of(gradient.scalar_type()),
                .seed = scramble(seed) + static_cast<std::uint32_t>(slot.index()),
                .share_begin = slot.share_begin()};
  for (std::size_t i = 0; i < slot.state().size(); ++i) {
    job.state[i] = slot.state()[i].tensor.data_ptr();
  }
  StepControl::aim(job, decided, slot.index());
  return job;
}

Pins weight_and_gradient(const Slot& slot) {
  Pins pins;
  pins.add(slot.values(), Access::Write);
  pins.add(slot.pending->gradient, Access::Read);
  return pins;
}

/// What the engine could pin beside the weight and the gradient.
std::int64_t room_for_state(const Slot& slot, const Engine& engine) {
  std::int64_t room = engine.pinnable_bytes();
  for (const at::Tensor& tensor : {slot.values(), slot.pending->gradient}) {
    const Managed found = locate(tensor);
    if (found && found.entry().pins == 0) room -= found.entry().bytes;
  }
  return room;
}

void move_state_to_host(const Slot& slot, Engine& engine) {
  for (const StateTensor& each : slot.state()) engine.move(locate(each.tensor).id, Place::Host);
}

bool state_in_use(const Slot& slot) {
  return std::ranges::any_of(
      slot.state(), [](const StateTensor& each) { return locate(each.tensor).entry().pins > 0; });
}

void update_whole(Slot& slot, const StepControl& control, std::uint32_t seed) {
  slot.make_state(Place::Device);
  Pins pins = weight_and_gradient(slot);
  for (const StateTensor& each : slot.state()) pins.add(each.tensor, Access::Write);
  pins.acquire();
  slot.rule()->update(job_for(slot, control.decided().data_ptr(), seed), control.device().type());
}

/// The room for the state of one slice.
std::int64_t slice_bytes(const Slot& slot, std::int64_t elements) {
  std::int64_t bytes = 0;
  for (const StatePart& part : slot.parts())
    bytes += round_up(part.bytes(elements), kStagedAlignment);
  return bytes;
}

std::int64_t least_slice_elements(const Slot& slot) {
  return round_up(kLeastSliceElements, slot.rule()->granule());
}

/// It grows by doubling, so that the size does not follow small changes of the room.
std::int64_t choose_slice_elements(const Slot& slot, std::int64_t room_bytes) {
  std::int64_t elements = least_slice_elements(slot);
  while (2 * elements <= std::min(slot.values().numel(), kMostSliceElements) &&
         kSlicesAtOnce * slice_bytes(slot, 2 * elements) <= room_bytes / 2) {
    elements *= 2;
  }
  return elements;
}

/// Passes state from the host through a ring of slices on the device and back.
class SlicedUpdate {
 public:
  SlicedUpdate(Slot& slot, Engine& engine, const StepControl& control, std::uint32_t seed)
      : slot_(slot),
        pending_(*slot.pending),
        engine_(engine),
        device_(control.device().type()),
        whole_(job_for(slot, control.decided().data_ptr(), seed)),
        elements_(pending_.slice_elements),
        slice_bytes_(slice_bytes(slot, elements_)) {}

  void run() {
    try {
      pump();
    } catch (const std::exception&) {
      wait_for_copies();
      throw;
    }
    wait_for_copies();
  }

 private:
  void pump() {
    const std::int64_t slices = divide_up(whole_.count, elements_);
    for (std::int64_t sent = pending_.computed_slices; pending_.returned_slices < slices;) {
      if (pending_.returned_slices < pending_.computed_slices) {
        copy(Place::Host, pending_.returned_slices);
        ++pending_.returned_slices;
      } else if (sent < std::min(slices, pending_.computed_slices + kSlicesAtOnce - 1)) {
        wait(sent);
        copy(Place::Device, sent++);
      } else {
        wait(pending_.computed_slices);
        compute(pending_.computed_slices);
        ++pending_.computed_slices;
      }
    }
  }

  [[nodiscard]] std::int64_t count(std::int64_t slice) const {
    return std::min(elements_, whole_.count - slice * elements_);
  }

  /// Where the ring has one part of a slice.
  [[nodiscard]] char* staged(std::int64_t slice, std::size_t part) const {
    std::int64_t offset = slice % kSlicesAtOnce * slice_bytes_;
    for (std::size_t before = 0; before < part; ++before) {
      offset += round_up(slot_.state()[before].part.bytes(elements_), kStagedAlignment);
    }
    return static_cast<char*>(pending_.staging.mutable_data()) + offset;
  }

  /// Waits for the last copy into or out of the slice's place in the ring.
  void wait(std::int64_t slice) { engine_.wait(fences_.at(slice % kSlicesAtOnce)); }

  void wait_for_copies() {
    for (std::int64_t slice = 0; slice < kSlicesAtOnce; ++slice) wait(slice);
  }

  void copy(Place to, std::int64_t slice) {
    for (std::size_t i = 0; i < slot_.state().size(); ++i) {
      const auto& [part, tensor] = slot_.state()[i];
      fences_.at(slice % kSlicesAtOnce) = engine_.copy_slice(
          to, tensor, part.bytes(slice * elements_), staged(slice, i), part.bytes(count(slice)));
    }
  }

  void compute(std::int64_t slice) {
    UpdateJob job = whole_;
    job.first = slice * elements_;
    job.count = count(slice);
    job.weight = static_cast<char*>(job.weight) + job.first * slot_.values().element_size();
    job.gradient =
        static_cast<const char*>(job.gradient) + job.first * pending_.gradient.element_size();
    for (std::size_t i = 0; i < slot_.state().size(); ++i) job.state[i] = staged(slice, i);
    engine_.backend().note_compute_access(staged(slice, 0), slice_bytes_, true);
    slot_.rule()->update(job, device_);
  }

  Slot& slot_;
  PendingUpdate& pending_;
  Engine& engine_;
  c10::DeviceType device_;
  UpdateJob whole_;
  std::int64_t elements_;
  std::int64_t slice_bytes_;
  std::array<Fence, kSlicesAtOnce> fences_{};
};

void update_in_slices(Slot& slot, Engine& engine, const StepControl& control, std::uint32_t seed) {
  slot.make_state(Place::Host);
  PendingUpdate& pending = *slot.pending;
  const std::int64_t room_bytes = room_for_state(slot, engine);
  Pins pins = weight_and_gradient(slot);
  if (pending.staging) pins.add(bytes_of(pending.staging), Access::Write);
  pins.acquire();
  std::optional<TensorId> made;
  if (!pending.staging) {
    pending.slice_elements = choose_slice_elements(slot, room_bytes);
    const std::int64_t bytes = kSlicesAtOnce * slice_bytes(slot, pending.slice_elements);
    // Each size has its own name, since a trace knows one size for each name.
    made = engine.make_pinned(text("optimizer staging of ", bytes, " bytes"), TensorKind::Other,
                              bytes);
    pending.staging = engine.make_storage(*made);
  }
  const absl::Cleanup unpin = [&] {
    if (made) engine.unpin(*made);
  };
  move_state_to_host(slot, engine);
  SlicedUpdate(slot, engine, control, seed).run();
}

}  // namespace

std::int64_t least_staging_bytes(const Slot& slot) {
  return kSlicesAtOnce * slice_bytes(slot, least_slice_elements(slot));
}

void update_on_device(Slot& slot, const StepControl& control, std::uint32_t seed) {
  const c10::DeviceGuard guard(control.device());
  check_dense(slot.pending->gradient, "an update that was put off");
  slot.reconcile();
  RuntimeCore* runtime = slot.runtime();
  if (runtime == nullptr || slot.values().numel() == 0 || state_in_use(slot)) {
    update_whole(slot, control, seed);
    return;
  }
  Engine& engine = runtime->engine();
  if (!slot.pending->staging && slot.state_bytes() <= room_for_state(slot, engine)) {
    try {
      update_whole(slot, control, seed);
      return;
    } catch (const OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): slices take less
    }
  }
  update_in_slices(slot, engine, control, seed);
}

void rescue_update(Slot& slot, const StepControl& control, std::uint32_t seed) {
  Engine& engine = slot.runtime()->engine();
  const std::shared_ptr<void> overdraft = engine.overdraw_host();
  try {
    update_on_device(slot, control, seed);
  } catch (const OutOfMemoryError&) {
    const bool managed = locate(slot.values()) && locate(slot.pending->gradient);
    if (!managed || !slot.rule()->runs_on_cpu() || slot.pending->computed_slices > 0 ||
        state_in_use(slot)) {
      throw;
    }
    const HostArena::Lease decided = engine.copy_to_host(control.decided());
    update_on_cpu(slot, *decided, seed);
    engine.wait(*slot.pending->on_cpu);
  }
}

void update_on_cpu(Slot& slot, HostBuffer& decided, std::uint32_t seed,
                   std::shared_ptr<CpuEffort> effort) {
  Engine& engine = slot.runtime()->engine();
  slot.reconcile();
  slot.make_state(Place::Host);
  move_state_to_host(slot, engine);
  std::vector<HostAccess> accesses{{slot.pending->gradient, false}, {slot.values(), true}};
  for (const StateTensor& each : slot.state()) accesses.push_back({each.tensor, true});
  slot.pending->on_cpu = engine.work_on_host(
      accesses, decided,
      [rule = slot.rule(), whole = job_for(slot, decided.data, seed),
       effort = std::move(effort)](std::span<void* const> host) {
        UpdateJob job = whole;
        job.gradient = host[0];
        job.weight = host[1];
        std::ranges::copy(host.subspan(2), job.state);
        const auto start = std::chrono::steady_clock::now();
        rule->update(job, c10::kCPU);
        if (!effort) return;
        effort->elements += job.count;
        effort->nanoseconds +=
            std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
      });
}

}  // namespace twinmem::detail

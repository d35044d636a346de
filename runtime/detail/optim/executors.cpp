#include <algorithm>
#include <bit>

#include <absl/cleanup/cleanup.h>
#include <c10/core/DeviceGuard.h>

#include <twinmem/runtime/detail/engine/pins.h>
#include <twinmem/runtime/detail/optim/executors.h>
#include <twinmem/stateful_tensor/detail/base/fail.h>
#include <twinmem/stateful_tensor/detail/base/rounding.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {
namespace {

/// One slice comes in while another is computed and a third goes out.
constexpr std::int64_t kRing = 3;
/// Each slice has room for three arrays of four bytes an element.
constexpr std::int64_t kStagingBytesPerElement = kRing * 3 * 4;
constexpr std::int64_t kMostSliceElements = std::int64_t{4} << 20;

/// `address` tells where the kernel finds a tensor.
template <typename Address>
UpdateJob job_for(const Slot& slot, const void* decided, std::uint32_t seed, Address address) {
  const auto& state = slot.state();
  const at::Tensor& gradient = slot.pending->gradient;
  UpdateJob job{.weight = address(slot.values()),
                .gradient = address(gradient),
                .extra = state[Slot::Extra].defined() ? address(state[Slot::Extra]) : nullptr,
                .exp_avg = address(state[Slot::ExpAvg]),
                .exp_avg_sq = address(state[Slot::ExpAvgSq]),
                .count = slot.values().numel(),
                .weight_format = format_of(slot.values().scalar_type()),
                .gradient_format = format_of(gradient.scalar_type()),
                .moment_format = format_of(state[Slot::ExpAvg].scalar_type()),
                .group = slot.pending->group,
                .seed = scramble(seed) + static_cast<std::uint32_t>(slot.index())};
  StepControl::aim(job, decided, slot.index());
  return job;
}

void* visible_address(const at::Tensor& tensor) {
  return tensor.data_ptr();
}

void* host_address(const at::Tensor& tensor) {
  return block_of(tensor)->host_address(tensor.data_ptr());
}

Pins weight_and_gradient(const Slot& slot) {
  Pins pins;
  pins.add(slot.values(), Access::Write);
  pins.add(slot.pending->gradient, Access::Read);
  return pins;
}

/// What the engine could pin beside the weight and the gradient.
std::int64_t room_for_state(const Slot& slot, Engine& engine) {
  std::int64_t room = engine.pinnable_bytes();
  for (const at::Tensor& tensor : {slot.values(), slot.pending->gradient}) {
    const Block* block = block_of(tensor);
    if (block != nullptr && engine.residency().entry(block->id()).pins == 0) room -= block->bytes();
  }
  return room;
}

void move_state_to_host(const Slot& slot, Engine& engine) {
  for (const at::Tensor& tensor : slot.state()) {
    if (tensor.defined()) engine.move(block_of(tensor)->id(), Place::Host);
  }
}

bool state_in_use(const Slot& slot, Engine& engine) {
  return std::any_of(slot.state().begin(), slot.state().end(), [&](const at::Tensor& tensor) {
    return tensor.defined() && engine.residency().entry(block_of(tensor)->id()).pins > 0;
  });
}

void update_whole(Slot& slot, const StepControl& control, std::uint32_t seed) {
  slot.make_state(Place::Device);
  Pins pins = weight_and_gradient(slot);
  for (const at::Tensor& tensor : slot.state()) pins.add(tensor, Access::Write);
  pins.acquire();
  kernels_for(control.device())
      .update(job_for(slot, control.decided().data_ptr(), seed, visible_address));
}

/// Passes state from the host through a ring of slices on the device and back.
class SlicedUpdate {
 public:
  SlicedUpdate(Slot& slot, Engine& engine, const StepControl& control, std::uint32_t seed)
      : slot_(slot),
        pending_(*slot.pending),
        engine_(engine),
        streams_(engine.device().state()->streams()),
        kernels_(kernels_for(control.device())),
        whole_(job_for(slot, control.decided().data_ptr(), seed, visible_address)),
        elements_(static_cast<std::int64_t>(pending_.staging.nbytes()) / kStagingBytesPerElement) {}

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
        copy(Stream::ToHost, pending_.returned_slices);
        ++pending_.returned_slices;
      } else if (sent < std::min(slices, pending_.computed_slices + kRing - 1)) {
        wait(sent);
        copy(Stream::ToDevice, sent++);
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
  [[nodiscard]] char* staged(std::int64_t slice, std::int64_t part) const {
    return static_cast<char*>(pending_.staging.mutable_data()) +
           (slice % kRing * 3 + part) * 4 * elements_;
  }
  /// For the last copy into or out of the slice's place in the ring.
  void wait(std::int64_t slice) {
    streams_.wait(fences_.at(slice % kRing), engine_.accounts().stalls());
  }
  void wait_for_copies() {
    for (std::int64_t slice = 0; slice < kRing; ++slice) wait(slice);
  }

  void copy(Stream stream, std::int64_t slice) {
    for (std::int64_t part = 0; part < 3; ++part) {
      const at::Tensor& tensor = slot_.state().at(part);
      if (!tensor.defined()) continue;
      char* host =
          static_cast<char*>(host_address(tensor)) + slice * elements_ * tensor.element_size();
      const std::int64_t bytes = count(slice) * tensor.element_size();
      fences_.at(slice % kRing) =
          block_of(tensor)->copy_part(stream, host, staged(slice, part), bytes);
      engine_.accounts().count_move(stream == Stream::ToHost ? Place::Host : Place::Device,
                                    TensorKind::OptimizerState, bytes);
    }
  }

  void compute(std::int64_t slice) {
    UpdateJob job = whole_;
    job.first = slice * elements_;
    job.count = count(slice);
    job.weight = static_cast<char*>(job.weight) + job.first * slot_.values().element_size();
    job.gradient =
        static_cast<const char*>(job.gradient) + job.first * pending_.gradient.element_size();
    job.extra = staged(slice, Slot::Extra);
    job.exp_avg = staged(slice, Slot::ExpAvg);
    job.exp_avg_sq = staged(slice, Slot::ExpAvgSq);
    engine_.backend().note_compute_access(job.extra, kStagingBytesPerElement / kRing * elements_,
                                          true);
    kernels_.update(job);
  }

  Slot& slot_;
  PendingUpdate& pending_;
  Engine& engine_;
  Streams& streams_;
  const Kernels& kernels_;
  UpdateJob whole_;
  std::int64_t elements_;
  std::array<Fence, kRing> fences_{};
};

void update_in_slices(Slot& slot, Engine& engine, const StepControl& control, std::uint32_t seed) {
  slot.make_state(Place::Host);
  // A power of two, so that the size does not follow small changes of the room.
  const std::int64_t elements = std::clamp(
      std::min(room_for_state(slot, engine) / 2 / kStagingBytesPerElement, slot.values().numel()),
      kLeastStagingBytes / kStagingBytesPerElement, kMostSliceElements);
  Pins pins = weight_and_gradient(slot);
  c10::Storage& staging = slot.pending->staging;
  if (staging) pins.add(bytes_of(staging), Access::Write);
  pins.acquire();
  const bool made = !staging;
  if (made) {
    const std::int64_t bytes = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(elements)) *
                               kStagingBytesPerElement;
    // A name for each size, since a trace knows one size for each name.
    staging = engine.make_pinned(text("optimizer staging of ", bytes, " bytes"), TensorKind::Other,
                                 bytes);
  }
  const absl::Cleanup unpin = [&] {
    if (made) engine.unpin(Block::of(*staging.unsafeGetStorageImpl())->id());
  };
  move_state_to_host(slot, engine);
  SlicedUpdate(slot, engine, control, seed).run();
}

}  // namespace

void update_on_device(Slot& slot, const StepControl& control, std::uint32_t seed) {
  const c10::DeviceGuard guard(control.device());
  check_dense(slot.pending->gradient, "an update that was put off");
  slot.reconcile();
  Engine* engine = slot.engine();
  if (engine == nullptr || slot.values().numel() == 0 || state_in_use(slot, *engine)) {
    update_whole(slot, control, seed);
    return;
  }
  const std::int64_t state_bytes = slot.values().numel() * slot.state_bytes_per_element();
  if (!slot.pending->staging && state_bytes <= room_for_state(slot, *engine)) {
    try {
      update_whole(slot, control, seed);
      return;
    } catch (const OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): slices take less
    }
  }
  update_in_slices(slot, *engine, control, seed);
}

void update_on_cpu(Slot& slot, HostBuffer& decided, std::uint32_t seed) {
  Engine& engine = *slot.engine();
  slot.reconcile();
  slot.make_state(Place::Host);
  move_state_to_host(slot, engine);
  Block* gradient = block_of(slot.pending->gradient);
  std::vector<TensorId> ids{gradient->id(), block_of(slot.values())->id()};
  for (const at::Tensor& tensor : slot.state()) {
    if (tensor.defined()) ids.push_back(block_of(tensor)->id());
  }
  engine.transfers().replicate(ids);
  for (const TensorId id : ids) engine.transfers().block(id)->before_cpu_work(id != gradient->id());
  Streams& streams = engine.device().state()->streams();
  streams.order(Stream::Cpu, decided.writer);
  engine.backend().note_queued_cpu_access(decided.data, decided.bytes, false);
  decided.worker = streams.run_on_cpu(
      [&kernels = cpu_kernels(), job = job_for(slot, decided.data, seed, host_address)] {
        kernels.update(job);
      });
  slot.pending->on_cpu = decided.worker;
  for (const TensorId id : ids)
    engine.transfers().block(id)->after_cpu_work(decided.worker, id != gradient->id());
}

}  // namespace twinmem::detail

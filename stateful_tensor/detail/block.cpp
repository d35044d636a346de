#include <algorithm>
#include <cstring>
#include <tuple>

#include <c10/core/CPUAllocator.h>

#include <twinmem/stateful_tensor/detail/base/lock.h>
#include <twinmem/stateful_tensor/detail/base/log.h>
#include <twinmem/stateful_tensor/detail/block.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

/// The context of a managed storage's DataPtr. Its deleter is how a block learns that the storage
/// has died or been given other memory, so the block needs no reference that would keep it alive.
struct Binding {
  WeakStorage storage;
  std::int64_t offset = 0;
  Block* block = nullptr;
  /// The memory, once the block is gone.
  std::shared_ptr<void> inherited;
  /// In its place, if the block was only on the disk.
  std::shared_ptr<DiskCopy> stranded;

  static void release(void* context) {
    if (in_forked_child()) return;
    Lock::run_when_idle([context] {
      const std::unique_ptr<Binding> self(static_cast<Binding*>(context));
      Block* block = self->block;
      if (block == nullptr) return;
      auto& bindings = block->bindings_;
      bindings.erase(std::find(bindings.begin(), bindings.end(), self.get()));
      if (bindings.empty()) block->owner()->block_emptied(*block);
    });
  }

  /// The storage, unless it is dying or has been given other memory.
  [[nodiscard]] c10::intrusive_ptr<c10::StorageImpl> live_storage() const {
    auto live = storage.lock();
    return live && unchecked_data_ptr(*live).get_context() == this ? live : nullptr;
  }
};

Block::~Block() {
  try {
    wait_for_copies();
    if (host_) home_.device->streams().wait(host_->worker, home_.stalls);
    if (!bindings_.empty()) {
      std::shared_ptr<void> memory = host_;
      if (device_visible_ || borrowed_) {
        memory =
            std::make_shared<c10::DataPtr>(std::move(device_visible_ ? device_.data : borrowed_));
      }
      for (Binding* binding : bindings_) {
        binding->block = nullptr;
        binding->inherited = memory;
        if (!memory) binding->stranded = disk_;
      }
    }
    if (device_.data.get_context() != nullptr) home_.device->backend().release(std::move(device_));
  } catch (const std::exception& error) {
    for (Binding* binding : bindings_) binding->block = nullptr;
    log(LogLevel::Info, "could not release a block in stream order: ", error.what());
  }
}

Block* Block::of(const c10::Storage& storage) {
  Lock::check_held();
  if (!storage) return nullptr;
  const auto* binding = unchecked_data_ptr(storage).cast_context<Binding>(&Binding::release);
  return binding != nullptr ? binding->block : nullptr;
}

void Block::take_device_memory(c10::DataPtr data) {
  device_ = home_.device->backend().track(std::move(data), bytes_);
  device_visible_ = true;
  point_storages();
}

void Block::reserve_host() {
  if (host_) return;
  host_ = home_.arena->allocate(bytes_, host_fit_);
  host_->owner = id_;
}

void Block::take_host_buffer(std::shared_ptr<HostBuffer> buffer) {
  host_ = std::move(buffer);
  host_->owner = id_;
  if (!device_visible_) point_storages();
}

void Block::drop_host_copy() {
  reload();
  host_.reset();
  if (!device_visible_) point_storages();
}

void Block::set_disk_copy(std::shared_ptr<DiskCopy> copy) {
  disk_ = std::move(copy);
  if (!device_visible_ && !host_) point_storages();
}

void Block::revive(const c10::Storage& storage) {
  if (!storage) return;
  const auto* binding = unchecked_data_ptr(storage).cast_context<Binding>(&Binding::release);
  if (binding == nullptr || !binding->stranded) return;
  const c10::Storage values = plain_cpu_storage(static_cast<std::int64_t>(storage.nbytes()));
  binding->stranded->read(binding->offset, static_cast<char*>(values.mutable_data()),
                          static_cast<std::int64_t>(values.nbytes()));
  const c10::Storage there = bytes_of(values).to(storage.device()).storage();
  storage.set_data_ptr_noswap(there.set_data_ptr({}));
}

char* Block::visible_data() const {
  if (device_visible_) return static_cast<char*>(device_.data.get());
  if (borrowed_) return static_cast<char*>(borrowed_.get());
  if (host_) return host_->data;
  return disk_ ? disk_->view() : nullptr;
}

c10::Storage Block::make_storage(std::int64_t offset, std::int64_t bytes) {
  const Backend& backend = home_.device->backend();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(nullptr, backend.torch_device()), backend.allocator(), true);
  bind(storage, offset);
  return storage;
}

c10::DataPtr Block::bind(const c10::Storage& storage, std::int64_t offset) {
  auto* binding = new Binding{storage.getWeakStorageImpl(), offset, this};
  bindings_.push_back(binding);
  char* data = visible_data();
  return storage.set_data_ptr(
      {data == nullptr ? data : data + offset, binding, &Binding::release, storage.device()});
}

void Block::give_memory_to(const c10::Storage& storage) {
  prepare(true);
  // Its binding is released later, and must not then report a block that is gone.
  for (Binding* binding : std::exchange(bindings_, {})) binding->block = nullptr;
  device_visible_ = false;
  storage.set_data_ptr_noswap(home_.device->backend().untrack(std::exchange(device_, {})));
}

void Block::take_storages(Block& other, std::int64_t offset) {
  for (Binding* binding : std::exchange(other.bindings_, {})) {
    binding->block = this;
    binding->offset += offset;
    bindings_.push_back(binding);
  }
  point_storages();
}

absl::InlinedVector<StorageKey, 1> Block::storages() const {
  absl::InlinedVector<StorageKey, 1> keys;
  for (const Binding* binding : bindings_) keys.push_back(storage_key(binding->storage));
  return keys;
}

void Block::point_storages() {
  Lock::check_held();
  char* data = visible_data();
  for (Binding* binding : bindings_) {
    const auto storage = binding->live_storage();
    if (!storage) continue;
    char* const own = data == nullptr ? data : data + binding->offset;
    std::ignore = storage->set_data_ptr({own, binding, &Binding::release, storage->device()})
                      .release_context();
    if (!home_.seals_spilled) continue;
    if (disk_ && data == disk_->view()) {
      forbid_access(c10::Storage(storage),
                    "this payload is on the disk. Ask its StatefulTensor for payload() again");
    } else {
      unseal_storage(c10::Storage(storage));
    }
  }
}

void Block::fetch() {
  if (borrowed_) {
    reserve_host();
    const c10::DataPtr pageable = std::move(borrowed_);
    borrowed_ = {};
    std::memcpy(host_data(), pageable.get(), bytes_);
    point_storages();
  }
  DeviceMemory memory = home_.device->backend().allocate(bytes_);
  // This follows the last write-back too: the compute stream waited for that in drop().
  arriving_ = copy_part(Stream::ToDevice, host_->data, memory.data.get(), bytes_);
  device_ = std::move(memory);
}

Fence Block::copy_part(Stream stream, char* host_part, void* device_part, std::int64_t bytes) {
  Streams& streams = home_.device->streams();
  streams.order(stream, host_->worker);
  if (stream == Stream::ToDevice) {
    return host_->reader = streams.copy(stream, device_part, host_part, bytes);
  }
  return host_->writer = streams.copy(stream, host_part, device_part, bytes);
}

char* Block::host_address(const void* visible) const {
  return host_->data + (static_cast<const char*>(visible) - visible_data());
}

void Block::before_cpu_work(bool write) {
  Streams& streams = home_.device->streams();
  streams.order(Stream::Cpu, host_->writer);
  if (write) streams.order(Stream::Cpu, host_->reader);
  home_.device->backend().note_queued_cpu_access(host_->data, bytes_, write);
}

void Block::after_cpu_work(Fence done, bool write) {
  host_->worker = done;
  if (write && on_device()) {
    device_outdated_ = true;
    if (std::exchange(device_visible_, false)) point_storages();
  }
}

void Block::reload() {
  if (!device_outdated_) return;
  arriving_ = copy_part(Stream::ToDevice, host_->data, device_.data.get(), bytes_);
  device_outdated_ = false;
  home_.owner->block_reloaded(*this);
}

void Block::prepare(bool write) {
  Streams& streams = home_.device->streams();
  if (!device_visible_) {
    reload();
    streams.wait(arriving_, home_.stalls);
    device_visible_ = true;
    point_storages();
  }
  if (write && host_) {
    streams.wait(leaving_, home_.stalls);
    streams.wait(host_->worker, home_.stalls);
    host_.reset();
  }
  if (write) disk_.reset();
  streams.maybe_delay(Stream::Compute);
  home_.device->backend().note_compute_access(device_.data.get(), bytes_, write);
}

void Block::write_back() {
  if (!device_visible_) prepare(false);
  reserve_host();
  // The compute stream has waited for the buffer's last owner, unless that left for the disk.
  home_.device->streams().order(Stream::ToHost, host_->reader);
  leaving_ = copy_part(Stream::ToHost, host_->data, device_.data.get(), bytes_);
}

void Block::wait_for_copies() {
  home_.device->streams().wait(arriving_, home_.stalls);
  home_.device->streams().wait(leaving_, home_.stalls);
}

void Block::drop() {
  wait_for_copies();
  device_outdated_ = false;
  if (std::exchange(device_visible_, false)) point_storages();
  home_.device->backend().release(std::exchange(device_, {}));
}

char* Block::host_data() {
  if (borrowed_) return static_cast<char*>(borrowed_.get());
  home_.device->streams().synchronize(host_->reader);
  home_.device->streams().synchronize(host_->writer);
  home_.device->streams().synchronize(host_->worker);
  home_.device->backend().note_cpu_access(host_->data, bytes_, true);
  return host_->data;
}

c10::Storage Block::host_storage() {
  char* data = host_data();
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes_),
          data_kept_by(host_, data, c10::kCPU), nullptr, false};
}

}  // namespace twinmem::detail

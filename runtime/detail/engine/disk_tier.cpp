// The part of DiskTier that reads and writes.
#include <algorithm>
#include <array>
#include <chrono>

#include <twinmem/runtime/detail/engine/disk_tier.h>
#include <twinmem/runtime/detail/engine/transfers.h>
#include <twinmem/runtime/detail/torch/profiler_range.h>
#include <twinmem/stateful_tensor/detail/base/log.h>

namespace twinmem::detail {

DiskTier::DiskTier(std::shared_ptr<DiskFile> spill, Transfers& transfers, Residency& residency,
                   Accounts& accounts, Streams& streams, Wait wait)
    : spill_(std::move(spill)),
      transfers_(transfers),
      residency_(residency),
      accounts_(accounts),
      streams_(streams),
      wait_(std::move(wait)),
      planner_(residency) {
  if (spill_->in_ram()) {
    log(LogLevel::Warning, spill_->path(), " is in RAM (tmpfs), so what spills there takes memory ",
        "too. Give disk= a folder on a drive");
  }
}

DiskTier::~DiskTier() {
  for (const auto& [copy, flight] : flights_) flight.job->cancel();
  for (const auto& [copy, flight] : flights_) flight.job->wait();
}

std::shared_ptr<void> DiskTier::hold(TensorId id) {
  held_.push_back(id);
  return {nullptr, [this, id](void* /*nothing*/) { held_.erase(std::ranges::find(held_, id)); }};
}

void DiskTier::launch(const Block& block, std::shared_ptr<DiskCopy> copy,
                      std::shared_ptr<HostBuffer> buffer, bool write) {
  if (log_enabled(LogLevel::Debug)) {
    log(LogLevel::Debug, write ? "write to disk " : "read from disk ", residency_.name(block.id()));
  }
  auto job = std::make_shared<DiskJob>(*copy, buffer->data, write);
  const std::array fences{buffer->writer, buffer->worker, write ? Fence() : buffer->reader};
  streams_.when_passed(fences, [this, job] { queue_.start(job); });
  accounts_.count_disk(write, block.bytes(), spill_->used_bytes());
  const DiskCopy* key = copy.get();
  flights_[key] = {block.id(), std::move(copy), std::move(buffer), std::move(job)};
}

bool DiskTier::start_write(Block& block) {
  const std::optional<std::int64_t> offset = spill_->take(block.bytes());
  if (!offset) return false;
  const auto copy = std::make_shared<DiskCopy>(spill_, *offset, block.bytes());
  launch(block, copy, block.host_buffer(), true);
  block.set_disk_copy(copy);
  in_use_ = true;
  return true;
}

/// Frees the room of tensors that have another copy too. Returns whether there were any.
bool DiskTier::drop_spare_copies() {
  bool dropped = !flights_.empty();
  while (!flights_.empty()) finish(flights_.begin()->first);
  for (TensorId id = 0; id < residency_.id_count(); ++id) {
    Block* block = transfers_.block(id);
    if (block == nullptr || !block->disk_copy() || !block->disk_copy()->file().is_spill()) continue;
    if (!block->has_host_copy()) {
      if (!block->on_device()) continue;
      block->prepare(false);
      residency_.mark_dirty(id);
    }
    block->set_disk_copy(nullptr);
    dropped = true;
  }
  return dropped;
}

void DiskTier::write_now(Block& block) {
  while (!block.disk_copy() && !start_write(block)) {
    if (drop_spare_copies()) continue;
    fail<DiskError>(
        "cannot spill ", residency_.name(block.id()), " (", format_bytes(block.bytes()), ") to ",
        spill_->path(), ": the spill file holds ", format_bytes(spill_->used_bytes()),
        " and may take ", format_bytes(spill_->limit_bytes()),
        ". That size is set at the start, so start again with a higher disk_limit, more ",
        "free space there or more host memory");
  }
  if (const std::exception_ptr error = finish(block.disk_copy().get())) {
    std::rethrow_exception(error);
  }
}

void DiskTier::land(const Flight& flight) {
  for (const Fence fence : {flight.buffer->reader, flight.buffer->writer, flight.buffer->worker}) {
    streams_.has_passed(fence);
  }
  Block* block = transfers_.block(flight.id);
  if (block == nullptr || block->disk_copy() != flight.copy) return;
  if (flight.job->error()) {
    failing_ = true;
    if (flight.job->writes()) block->set_disk_copy(nullptr);
  } else if (flight.job->writes()) {
    flight.copy->mark_written();
  } else if (!block->has_host_copy()) {
    block->take_host_buffer(flight.buffer);
    planner_.note_arrival(flight.id);
  }
}

void DiskTier::collect() {
  for (auto next = flights_.begin(); next != flights_.end();) {
    const auto at = next++;
    if (at->second.job->done()) {
      land(flights_.extract(at).mapped());
    } else if (at->second.copy.use_count() == 1) {
      at->second.job->cancel();
    }
  }
}

void DiskTier::wait_for(absl::FunctionRef<void()> work) {
  const ProfilerRange range("twinmem::wait_for_disk");
  const auto start = std::chrono::steady_clock::now();
  wait_(work);
  accounts_.count_disk_wait(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

std::exception_ptr DiskTier::finish(const DiskCopy* copy) {
  const auto found = flights_.find(copy);
  if (found == flights_.end()) return nullptr;
  const std::shared_ptr<DiskJob> job = found->second.job;
  if (!job->done()) wait_for([&] { job->wait(); });
  land(flights_.extract(copy).mapped());
  return job->error();
}

void DiskTier::reserve_host(Block& block) {
  if (block.has_host_copy()) return;
  const std::shared_ptr<void> held = hold(block.id());
  block.take_host_buffer(obtain(block.bytes()));
  planner_.note_arrival(block.id());
}

/// Fills the new host copy of a clean tensor. Its disk copy stays good.
void DiskTier::copy_from_device(Block& block) {
  try {
    block.write_back();
  } catch (const std::exception&) {
    block.drop_host_copy();
    throw;
  }
  accounts_.count_move(Place::Host, residency_.entry(block.id()).kind, block.bytes());
}

void DiskTier::forget(Block& block) {
  finish(block.disk_copy().get());
  block.set_disk_copy(nullptr);
}

void DiskTier::bring_to_host(TensorId id, bool write) {
  Block& block = *transfers_.block(id);
  const std::shared_ptr<void> held = hold(id);
  if (block.only_on_disk()) {
    // A read ahead that has failed gets a second chance below.
    collect();
    if (!block.has_host_copy() && !flights_.contains(block.disk_copy().get())) {
      launch(block, block.disk_copy(), obtain(block.bytes()), false);
    }
    if (!block.has_host_copy()) read_ahead();
    const std::exception_ptr error = finish(block.disk_copy().get());
    if (error && !block.has_host_copy()) std::rethrow_exception(error);
  } else if (!block.has_host_copy() && !residency_.entry(id).dirty) {
    reserve_host(block);
    if (block.on_device()) copy_from_device(block);
  }
  if (write && block.has_host_copy()) forget(block);
  transfers_.note_levels();
}

void DiskTier::use_on_host(TensorId id, bool write) {
  planner_.note_host_use(id);
  bring_to_host(id, write);
}

void DiskTier::spill(TensorId id) {
  Block& block = *transfers_.block(id);
  if (!block.only_on_disk()) {
    bring_to_host(id);
    write_now(block);
    block.drop_host_copy();
  }
}

void DiskTier::read_part(const Block& block, std::int64_t begin, char* data, std::int64_t bytes) {
  wait_for([&, copy = block.disk_copy()] { copy->read(begin, data, bytes); });
  accounts_.count_disk(false, bytes, spill_->used_bytes());
}

void DiskTier::take_copy(TensorId id, std::shared_ptr<DiskCopy> copy) {
  Block& block = *transfers_.block(id);
  forget(block);
  block.set_disk_copy(std::move(copy));
  if (block.on_device()) {
    block.drop();
    residency_.moved(id, Place::Host);
  }
  block.drop_host_copy();
  if (HostArena::Lease lease = transfers_.arena().try_allocate(block.bytes())) {
    launch(block, block.disk_copy(), std::move(lease), false);
    bring_to_host(id);
  } else {
    in_use_ = true;
  }
}

bool DiskTier::ready(TensorId id) {
  const Block& block = *transfers_.block(id);
  if (block.only_on_disk()) collect();
  return !block.only_on_disk();
}

bool DiskTier::reserve_spare_room(TensorId id) {
  Block& block = *transfers_.block(id);
  if (block.has_host_copy()) return true;
  std::shared_ptr<HostBuffer> buffer = try_obtain(id, HostHolding::State::Replica);
  if (buffer) block.take_host_buffer(std::move(buffer));
  return block.has_host_copy();
}

void DiskTier::before_eviction(TensorId id) {
  Block& block = *transfers_.block(id);
  planner_.note_arrival(id);
  if (block.has_host_copy() || !block.disk_copy()) return;
  collect();
  if (std::shared_ptr<HostBuffer> buffer = try_obtain(id, HostHolding::State::Written)) {
    block.take_host_buffer(std::move(buffer));
    copy_from_device(block);
    transfers_.note_levels();
  }
}

void DiskTier::after_eviction(TensorId id) {
  leaving_.erase(id);
  Block& block = *transfers_.block(id);
  if (!in_use_ || failing_ || !block.has_host_copy()) return;
  if (state_of(block) == HostHolding::State::Unwritten && planner_.will_spill(id)) {
    start_write(block);
  }
}

void DiskTier::after_adjustment() {
  planner_.note_adjustment();
  if (!in_use_) return;
  collect();
  read_ahead();
  transfers_.note_levels();
}

void DiskTier::end_iteration() {
  accounts_.count_disk_work(queue_.take_busy_seconds(), spill_->used_bytes());
  failing_ = false;
}

}  // namespace twinmem::detail

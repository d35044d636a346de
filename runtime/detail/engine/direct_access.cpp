// The part of Engine that reaches a tensor's bytes where they are, without a use.
#include <vector>

#include <twinmem/runtime/detail/engine/engine.h>
#include <twinmem/stateful_tensor/detail/torch/tensors.h>

namespace twinmem::detail {

void* Engine::address(TensorId id) const {
  return transfers_.block(id)->visible_data();
}

c10::Storage Engine::host_storage(TensorId id) {
  Block& block = *transfers_.block(id);
  if (block.borrows()) return {};
  transfers_.use_on_host(id, true);
  return block.host_storage();
}

void Engine::exchange(const c10::Storage& storage, std::int64_t begin, const at::Tensor& staged,
                      bool write) {
  await_turn();
  Block& block = *Block::of(storage);
  c10::Storage memory = storage;
  if (block.on_device()) {
    block.prepare(write);
    if (write) residency_.mark_dirty(block.id());
  } else if (block.only_on_disk() && !write) {
    begin += static_cast<const char*>(storage.data()) - block.visible_data();
    transfers_.disk()->read_part(block, begin, static_cast<char*>(staged.data_ptr()),
                                 staged.numel());
    return;
  } else {
    transfers_.use_on_host(block.id(), write);
    begin += static_cast<const char*>(storage.data()) - block.visible_data();
    memory = block.host_storage();
  }
  const at::Tensor there = bytes_of(memory, begin, begin + staged.numel());
  (write ? there : staged).copy_(write ? staged : there);
  if (block.on_device()) {
    accounts_.count_move(write ? Place::Device : Place::Host, entry(block.id()).kind,
                         staged.numel());
  }
}

void Engine::copy_across(Place to, TensorKind kind, const at::Tensor& target,
                         const at::Tensor& source) {
  await_turn();
  target.copy_(source);
  if (source.is_cuda() && target.is_cuda()) return;
  accounts_.count_move(to, kind, static_cast<std::int64_t>(source.nbytes()));
}

Fence Engine::copy_slice(Place to, const at::Tensor& evicted, std::int64_t offset_bytes,
                         void* device_data, std::int64_t bytes) {
  Block& block = *Block::of(evicted.storage());
  transfers_.use_on_host(block.id(), to == Place::Host);
  const Fence fence =
      block.copy_part(to == Place::Device ? Stream::ToDevice : Stream::ToHost,
                      block.host_address(evicted.data_ptr()) + offset_bytes, device_data, bytes);
  accounts_.count_move(to, entry(block.id()).kind, bytes);
  return fence;
}

HostArena::Lease Engine::copy_to_host(const at::Tensor& bytes) {
  HostArena::Lease copy = has_disk() ? transfers_.disk()->obtain(bytes.numel())
                                     : transfers_.arena().allocate(bytes.numel());
  if (has_disk()) {
    for (const Fence last : {copy->reader, copy->worker})
      state_.streams().order(Stream::ToHost, last);
  }
  copy->writer = state_.streams().copy(Stream::ToHost, copy->data, bytes.data_ptr(), bytes.numel());
  accounts_.count_move(Place::Host, TensorKind::Other, bytes.numel());
  return copy;
}

Fence Engine::work_on_host(std::span<const HostAccess> accesses, HostBuffer& input,
                           std::function<void(std::span<void* const>)> work) {
  await_turn();
  std::vector<TensorId> ids;
  std::vector<std::shared_ptr<void>> held;
  for (const HostAccess& access : accesses) {
    ids.push_back(locate(access.tensor).id);
    if (has_disk()) held.push_back(transfers_.use_on_host(ids.back(), access.write));
  }
  transfers_.replicate(ids);
  std::vector<void*> addresses;
  for (const auto& [tensor, write] : accesses) {
    Block& block = *Block::of(tensor.storage());
    block.before_cpu_work(write);
    addresses.push_back(block.host_address(tensor.data_ptr()));
  }
  Streams& streams = state_.streams();
  streams.order(Stream::Cpu, input.writer);
  backend().note_queued_cpu_access(input.data, input.bytes, false);
  input.worker = streams.run_on_cpu(
      [work = std::move(work), addresses = std::move(addresses)] { work(addresses); });
  for (const auto& [tensor, write] : accesses) {
    Block::of(tensor.storage())->after_cpu_work(input.worker, write);
  }
  return input.worker;
}

void Engine::postpone_prefetch(TensorId id) {
  transfers_.set_postponed(id, true);
}

void Engine::reload(TensorId id) {
  transfers_.set_postponed(id, false);
  transfers_.block(id)->reload();
}

void Engine::block_reloaded(Block& block) {
  accounts_.count_move(Place::Device, residency_.entry(block.id()).kind, block.bytes());
}

void Engine::wait(Fence fence) {
  state_.streams().wait(fence, accounts_.stalls());
}

}  // namespace twinmem::detail

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/hash.h>

#include <twinmem/runtime/detail/torch/random_state.h>

namespace twinmem::detail {

at::Tensor random_state(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_random_state(c10::Device device, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

std::uint64_t random_position(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  if (!device.is_cpu()) return c10::get_hash(generator.current_seed(), generator.get_offset());
  const at::mt19937_data_pod state = generator.get<at::CPUGeneratorImpl>()->engine().data();
  return c10::get_hash(state.next_, state.state_.front(), state.state_.back());
}

}  // namespace twinmem::detail

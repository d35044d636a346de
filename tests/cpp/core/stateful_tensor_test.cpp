#include <cmath>
#include <optional>

#include <ATen/ops/arange.h>

#include "payloads.h"

namespace twinmem::testing {

TEST_CASE("a tensor with a payload may go to any state, and FREE drops the payload") {
  const auto states = {TensorState::Hold, TensorState::HoldAfterFwd, TensorState::HoldAfterBwd,
                       TensorState::Compute};
  const TestDevice device;
  StatefulTensorManager manager(device);
  auto tensor = std::make_shared<StatefulTensor>(host_values(16), "w");
  if (GENERATE(false, true)) manager.register_tensor(tensor);
  CHECK(tensor->state() == TensorState::Hold);
  for (const TensorState from : states) {
    for (const TensorState to : states) {
      tensor->trans_state(from);
      tensor->trans_state(to);
      CHECK(tensor->state() == to);
    }
  }
  tensor->trans_state(TensorState::Free);
  CHECK_FALSE(tensor->payload().defined());
  CHECK(tensor->bytes() == 0);
  for (const TensorState to : states) {
    CHECK_FAILS(tensor->trans_state(to), StateError, "\"w\" is FREE");
  }
  tensor->set_null();
  CHECK(tensor->state() == TensorState::Free);
}

TEST_CASE("a starting state must agree with the payload") {
  CHECK(StatefulTensor().state() == TensorState::Free);
  CHECK_FAILS(StatefulTensor({}, "", TensorState::Hold), InvalidArgumentError, "without a payload");
  CHECK_FAILS(StatefulTensor(host_values(4), "", TensorState::Free), InvalidArgumentError, "FREE");
}

TEST_CASE("the payload calls copy, adopt and hand over") {
  const TestDevice device;
  StatefulTensorManager manager(device);
  const bool on_device = GENERATE(false, true);
  const at::Tensor values = on_device ? device_values(device, 24) : host_values(24);
  const void* buffer = values.const_data_ptr();
  auto first = std::make_shared<StatefulTensor>(at::Tensor(), "first");
  auto second = std::make_shared<StatefulTensor>(at::Tensor(), "second");
  if (GENERATE(false, true)) manager.register_tensor(first);
  if (GENERATE(false, true)) manager.register_tensor(second);

  CHECK_FAILS(first->payload_copy(values), StateError, "FREE");
  first->payload_reset(values);
  CHECK(first->state() == TensorState::Hold);
  CHECK(first->payload().const_data_ptr() == buffer);

  first->payload_copy(host_values(24, 3).to(at::kHalf));
  CHECK(first->payload().scalar_type() == at::kFloat);
  CHECK(first->payload().const_data_ptr() == buffer);
  CHECK_FAILS(first->payload_copy(host_values(4)), InvalidArgumentError, "[1] into the shape [6]");

  first->trans_state(TensorState::HoldAfterBwd);
  second->payload_relay(*first);
  CHECK(first->state() == TensorState::Free);
  CHECK(second->state() == TensorState::Hold);
  CHECK(second->payload().const_data_ptr() == buffer);
  CHECK_FAILS(first->payload_relay(*std::make_shared<StatefulTensor>()), StateError, "FREE");
  first->payload_reset(host_values(4));
  CHECK_FAILS(first->payload_relay(*second), StateError, "would overwrite");
  CHECK(second->on_device() == on_device);
  CHECK(all_equal(second->payload(), 3));
}

TEST_CASE("the ledger gives bytes by place and state") {
  const TestDevice device;
  StatefulTensorManager manager(device);
  const auto host_and_device = [&] {
    return std::vector{manager.ledger().bytes(Place::Host), manager.ledger().bytes(Place::Device)};
  };
  using Bytes = std::vector<std::int64_t>;
  const Stateful a = registered(manager, device_values(device, 8));
  const Stateful b = registered(manager, host_values(60));
  const Stateful c = registered(manager, device_values(device, 28));
  const Stateful d = registered(manager, {});
  c->trans_state(TensorState::HoldAfterFwd);
  CHECK(host_and_device() == Bytes{60, 36});
  CHECK(manager.ledger().bytes(Place::Device, TensorState::HoldAfterFwd) == 28);

  c->payload_reset(host_values(12));
  d->payload_reset(host_values(12));
  CHECK(host_and_device() == Bytes{84, 8});

  a->move_to(Place::Host);
  c->move_to(Place::Device);
  CHECK(host_and_device() == Bytes{80, 12});
  CHECK(c->state() == TensorState::HoldAfterFwd);

  a->trans_state(TensorState::Compute);
  b->trans_state(TensorState::HoldAfterBwd);
  CHECK(host_and_device() == Bytes{80, 12});
  CHECK(manager.ledger().bytes(Place::Host, TensorState::Hold) == 12);
  CHECK(manager.ledger().bytes(Place::Host, TensorState::HoldAfterBwd) == 60);
  CHECK(manager.ledger().bytes(Place::Host, TensorState::Compute) == 8);
}

TEST_CASE("a view counts and moves its own elements alone") {
  const TestDevice device;
  StatefulTensorManager manager(device, "cpu");
  const at::Tensor whole = at::arange(1024, at::kFloat);
  const at::Tensor view =
      GENERATE(false, true) ? whole.slice(0, 8, 16).view({2, 4}).t() : whole.slice(0, 8, 24, 2);
  const at::Tensor expected = view.add(1);
  const Stateful tensor = registered(manager, view);
  use(manager, *tensor);
  CHECK(manager.cpu_gpu_move_volume() == 32);
  tensor->move_to(Place::Host);
  CHECK(tensor->payload().equal(expected));
  CHECK(whole.equal(at::arange(1024, at::kFloat)));
}

TEST_CASE("the move helpers keep the count of model data") {
  const TestDevice device;
  StatefulTensorManager manager(device);
  const Stateful single = registered(manager, device_values(device, 24).view({2, 3}));
  CHECK(manager.model_bytes(Place::Device) == 24);
  CHECK(memory_usage(*single) == MemoryUsage{.device_bytes = 24});

  move_to_cpu(*single);
  CHECK(manager.model_bytes(Place::Device) == 0);
  CHECK(memory_usage(*single) == MemoryUsage{.host_bytes = 24});
  CHECK(single->payload().sum().item<float>() == 6);

  const Stateful half = registered(manager, host_values(24, 0).view({2, 3}).to(at::kHalf));
  move_inline(*half, device);
  tensor_move(*single, *half);
  CHECK(manager.model_bytes(Place::Device) == 12);
  CHECK(manager.model_bytes(Place::Host) == 0);
  CHECK(single->state() == TensorState::Free);
  CHECK(half->payload().sum().item<float>() == 6);
}

TEST_CASE("the move helpers take plain tensors") {
  const TestDevice device;
  const at::Tensor source = host_values(24, 2);
  move_inline(source, device);
  CHECK(memory_usage(source) == MemoryUsage{.device_bytes = 24});
  move_to_cpu(source);
  CHECK(memory_usage(source) == MemoryUsage{.host_bytes = 24});

  tensor_move(source, source);
  tensor_move(source, source.view({6}));
  CHECK_FAILS(tensor_move(source, host_values(48).view({2, 6})), InvalidArgumentError, "[2, 6]");
  CHECK(all_equal(source, 2));

  const at::Tensor target = device_values(device, 24, 0);
  tensor_move(source, target);
  CHECK(source.numel() == 0);
  CHECK(all_equal(target, 2));
}

TEST_CASE("a storage is emptied and grown while the shape stays") {
  const TestDevice device;
  const auto scope = device.scope();
  const std::int64_t before = device.allocated_bytes();
  const at::Tensor tensor = device_values(device, 4096).view({32, 32});
  CHECK_FAILS(free_storage(tensor[0]), InvalidArgumentError, "view of a larger one");
  free_storage(tensor);
  free_storage(tensor);
  CHECK(device.allocated_bytes() == before);
  CHECK(memory_usage(tensor) == MemoryUsage{});
  CHECK_FAILS(StatefulTensor(tensor), StateError, "has been freed");
  alloc_storage(tensor);
  CHECK(device.allocated_bytes() == before + 4096);
  CHECK(tensor.sizes() == at::IntArrayRef{32, 32});
  CHECK(all_equal(tensor.fill_(5), 5));
}

TEST_CASE("the memory fraction sets the capacity, and a refused one is not stored") {
  const TestDevice device;
  const Device other("emulated", {.capacity = "1GiB"});
  device.set_memory_fraction(0.5);
  for (const double fraction : {0.0, -0.5, 1.5, std::nan("")}) {
    CHECK_FAILS(device.set_memory_fraction(fraction), InvalidArgumentError, "It stays 0.5");
  }
  CHECK(std::abs(device.capacity() - device.total_bytes() / 2) <= 1);
  CHECK(other.capacity() == 1024 * kMiB);
}

TEST_CASE("the memory fraction caps the allocator") {
  const TestDevice device;
  device.set_capacity(static_cast<double>(device.allocated_bytes() + 128 * kMiB));
  CHECK(device_values(device, kMiB).defined());
  const std::string refusal = error_of<std::exception>([&] { device_values(device, 4096 * kMiB); });
  CHECK(contains(refusal, "out of memory"));
}

TEST_CASE("of several memory limits the lowest holds, until its manager goes") {
  const TestDevice device;
  std::optional<StatefulTensorManager> low(std::in_place, device, "auto", Limits{"256MiB"});
  {
    const StatefulTensorManager high(device, "auto", {.memory_limit = "512MiB"});
    CHECK(device.capacity() == 256 * kMiB);
    low.reset();
    CHECK(device.capacity() == 512 * kMiB);
  }
  CHECK(device.capacity() == device.total_bytes());
}

}  // namespace twinmem::testing

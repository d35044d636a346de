"""Stateful tensors, their manager and the monitors, as Python sees them."""

import json

import pytest
import torch

import twinmem
from support import ON_GPU
from twinmem import StatefulTensor, StatefulTensorManager, TensorState

MIB = 2**20


def ones_on(device, *shape, dtype=torch.float32):
    with device.scope():
        return torch.ones(*shape, dtype=dtype, device=device.torch_device)


def register(manager, *payloads):
    tensors = [StatefulTensor(payload, name=f"t{i}") for i, payload in enumerate(payloads)]
    for tensor in tensors:
        manager.register(tensor)
    return tensors


@pytest.mark.gpu
def test_tensors_that_take_several_turns_on_the_link_arrive_whole(device):
    def values(index):
        return torch.arange(
            index, index + 70_000_001, dtype=torch.int32, device=device.torch_device
        )

    manager = StatefulTensorManager(device)
    tensors = register(manager, *map(values, range(2)))
    for place in ("host", "device"):
        for tensor in tensors:
            tensor.move_to(place)
    assert all(torch.equal(each.payload, values(index)) for index, each in enumerate(tensors))


def test_states_and_payload_calls():
    tensor, other = StatefulTensor(name="w", kind="weight"), StatefulTensor()
    assert (tensor.state, tensor.payload, tensor.kind) == (TensorState.FREE, None, "weight")
    with pytest.raises(twinmem.StateError, match='"w" is FREE'):
        tensor.trans_state(TensorState.COMPUTE)

    values = torch.zeros(2, 3)
    tensor.payload_reset(values)
    tensor.payload_copy(torch.ones(2, 3, dtype=torch.float16))
    assert tensor.state is TensorState.HOLD
    assert tensor.payload is values
    assert values.sum() == 6
    with pytest.raises(twinmem.InvalidArgumentError, match=r"\[3\] into the shape \[2, 3\]"):
        tensor.payload_copy(torch.ones(3))

    other.payload_relay(tensor)
    assert (tensor.state, other.state, other.bytes) == (TensorState.FREE, TensorState.HOLD, 24)
    other.set_null()
    other.set_null()
    assert other.payload is None


def test_ledger(device):
    manager = StatefulTensorManager(device)
    a, b, c, d = register(manager, ones_on(device, 2), torch.ones(15), ones_on(device, 7), None)
    c.trans_state(TensorState.HOLD_AFTER_FWD)

    def places():
        return manager.ledger.bytes("host"), manager.ledger.bytes("device")

    assert places() == (60, 36)
    c.payload_reset(torch.ones(3))
    d.payload_reset(torch.ones(3))
    assert places() == (84, 8)
    a.move_to("host")
    c.move_to("device")
    assert places() == (80, 12)
    a.trans_state(TensorState.COMPUTE)
    b.trans_state(TensorState.HOLD_AFTER_BWD)
    assert [manager.ledger.bytes("host", state) for state in TensorState] == [0, 12, 0, 60, 8]


def test_moves_keep_the_count_of_model_data(device):
    manager = StatefulTensorManager(device)
    (single,) = register(manager, ones_on(device, 2, 3))
    assert manager.model_bytes("device") == 24
    twinmem.move_to_cpu(single)
    assert manager.model_bytes("device") == 0
    assert twinmem.memory_usage(single) == (0, 24)
    (half,) = register(manager, ones_on(device, 2, 3, dtype=torch.float16).zero_())
    twinmem.tensor_move(single, half)
    assert manager.model_bytes("device") == 12
    assert single.state is TensorState.FREE
    assert half.payload.sum() == 6


def test_moves_take_parameters(device):
    weight = torch.nn.Parameter(torch.ones(2, 3))
    twinmem.move_inline(weight, device)
    assert twinmem.memory_usage(weight) == (24, 0)
    target = torch.zeros(2, 3, dtype=torch.float64)
    twinmem.tensor_move(weight, target)
    assert (weight.numel(), target.sum(), target.requires_grad) == (0, 6, False)

    twinmem.free_storage(target)
    assert (target.untyped_storage().nbytes(), target.shape) == (0, (2, 3))
    twinmem.alloc_storage(target)
    assert target.fill_(2).sum() == 12
    with pytest.raises(twinmem.InvalidArgumentError, match="list"):
        twinmem.move_to_cpu([1.0])


@pytest.mark.gpu
def test_a_plain_tensor_moves_to_the_current_gpu():
    tensor = torch.ones(4)
    twinmem.move_inline(tensor, "cuda")
    assert tensor.is_cuda


def test_the_fraction_caps_the_allocator(device):
    device.set_memory_fraction(0.5)
    for fraction in (0, -1, 1.01, float("nan")):
        with pytest.raises(twinmem.InvalidArgumentError, match=r"\(0, 1\].*stays 0.5"):
            device.set_memory_fraction(fraction)
    assert device.capacity == pytest.approx(device.total_bytes / 2, abs=1)
    with pytest.raises(torch.OutOfMemoryError), device.scope():
        torch.empty(device.capacity + MIB, dtype=torch.uint8, device=device.torch_device)


@pytest.mark.parametrize(
    ("policy", "volumes", "last"),
    [
        ("cpu", [1152, 1280], [{0}, {1}, {2}, {0}, {1}]),
        ("cuda", [384, 0], [{0, 1, 2}] * 5),
        ("auto", [None, None, 512, 512], [{0, 1}]),
    ],
)
def test_three_tensors_of_128_mib(device, policy, volumes, last):
    # A GPU's allocator holds more than these tensors, so there the limit is on model data.
    tight = policy == "auto"
    limit = 256 * MIB if tight and ON_GPU else None
    manager = StatefulTensorManager(device, policy, model_data_limit=limit)
    tensors = register(manager, *(torch.zeros(32 * MIB) for _ in range(3)))
    for volume in volumes:
        if tight and not ON_GPU:
            capacity_gib = 1.26 if manager.warmup else 0.26 / 0.9
            device.set_memory_fraction(capacity_gib * 2**30 / device.total_bytes)
        seen = []
        for index in (0, 1, 2, 0, 1):
            tensors[index].trans_state(TensorState.COMPUTE)
            manager.adjust_layout()
            tensors[index].payload[-1] += 1
            tensors[index].trans_state(TensorState.HOLD)
            seen.append({i for i, tensor in enumerate(tensors) if tensor.on_device})
        assert volume is None or manager.cpu_gpu_move_volume == volume * MIB
        manager.reset()
    assert seen[-len(last) :] == last
    assert [tensor.payload[-1] / len(volumes) for tensor in tensors] == [2, 2, 1]


def test_the_collector_samples_warm_up(device):
    manager = StatefulTensorManager(device, "cpu")
    base = device.allocated_bytes
    for tensor, activations in zip(
        register(manager, torch.ones(256), torch.ones(512)), (1024, 128), strict=True
    ):
        tensor.trans_state(TensorState.COMPUTE, read_only=True)
        manager.adjust_layout()
        ones_on(device, activations)
        tensor.trans_state(TensorState.HOLD)
    manager.end_iteration()
    stats = manager.memory_stats
    assert stats.model_data_list("device") == [1024, 2048]
    assert stats.model_data_list("host") == [2048, 1024]
    assert stats.non_model_data_list("device") == [base + 4096, base + 512]
    assert stats.margin_bytes == device.capacity - base - 5120
    assert (manager.last_iteration.h2d_bytes, manager.last_iteration.d2h_bytes) == (3072, 0)


@pytest.mark.parametrize("kind", [twinmem.SyncMemoryMonitor, twinmem.SamplingMemoryMonitor])
def test_monitors_export_json(device, tmp_path, kind):
    monitor = kind(device)
    peak = device.allocated_bytes + 4096
    monitor.start()
    held = ones_on(device, 1024)
    assert monitor.finish() == peak
    del held
    monitor.save(tmp_path / "peaks.json")
    saved = json.loads((tmp_path / "peaks.json").read_text())
    assert saved == {"version": 1, "time_stamps": monitor.time_stamps, "samples": [peak]}
    with pytest.raises(twinmem.Error, match="missing"):
        monitor.save(tmp_path / "peaks.json" / "missing")


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("24GiB", 24 * 2**30),
        ("24 gb", 24 * 10**9),
        ("24G", 24 * 2**30),
        ("1.5GiB", 3 * 2**29),
        ("1_000_000", 10**6),
        (24e9, 24 * 10**9),
        (torch.tensor(4096), 4096),
    ],
)
def test_sizes_are_read_as_people_type_them(size, expected):
    assert twinmem.Device("emulated", capacity=size).capacity == expected
    device = twinmem.Device("emulated", capacity="100GB")
    manager = StatefulTensorManager(device, memory_limit=size)
    assert manager.device.capacity == expected

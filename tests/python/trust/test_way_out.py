"""After a memory error nothing is lost, and the weights can be read, saved and given back."""

import contextlib
import re

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, WIDTH, assert_same_bits, free_leftovers, mlp, mlp_loss, snapshot
from twins import adamw, assert_like_plain, deferred_adamw, sgd, steps

MATRIX = 4 * WIDTH * WIDTH


@contextlib.contextmanager
def crowded(rt, free_bytes):
    """Other data takes all of the emulated device but `free_bytes`."""
    device = rt.managed_device
    room = device.capacity - device.allocated_bytes + rt.model_bytes("device")
    with device.scope():
        other = [torch.empty(room - free_bytes, dtype=torch.uint8)]
    try:
        yield
    finally:
        other.clear()


def after(count, make):
    model = mlp().to(TORCH_DEVICE)
    torch.manual_seed(1)
    steps(model, optimizer := make(model), count)
    optimizer.zero_grad()
    return model, optimizer


def by_reading(model, _rt, _folder):
    return {name: weight.to("cpu", copy=True).detach() for name, weight in model.named_parameters()}


def by_saving(_model, rt, folder):
    rt.save(folder)
    with twinmem.manage(other := mlp(), device="emulated", weights=folder):
        return snapshot(other)


def by_closing(model, rt, _folder):
    rt.close()
    return snapshot(model)


each_way_out = pytest.mark.parametrize("way_out", [by_reading, by_saving, by_closing])


@each_way_out
@pytest.mark.parametrize("count", [1, 3])
def test_queued_updates_run_although_the_device_is_full(device, way_out, count, tmp_path):
    free_leftovers()
    expected = snapshot(after(count, deferred_adamw)[0])
    model = mlp()
    optimizer = deferred_adamw(model)
    limit = device.allocated_bytes + (200 << 20 if TORCH_DEVICE.type == "cuda" else 1 << 20)
    with twinmem.manage(model, optimizer, device, memory_limit=limit) as rt:
        torch.manual_seed(1)
        steps(model, optimizer, count)
        optimizer.zero_grad()
        inputs, other, size = torch.ones(1, WIDTH, device=TORCH_DEVICE), [], limit
        while size >= MATRIX // 4:
            try:
                with device.scope():
                    other.append(torch.empty(size, dtype=torch.uint8, device=TORCH_DEVICE))
            except torch.OutOfMemoryError:
                size //= 2
        with pytest.raises(torch.OutOfMemoryError, match="free tensors that the program keeps"):
            model(inputs)
        assert_same_bits(way_out(model, rt, tmp_path), expected)


@each_way_out
def test_queued_updates_run_although_the_host_is_full(device, way_out, tmp_path):
    expected = snapshot(after(1, deferred_adamw)[0])
    model = mlp()
    optimizer = deferred_adamw(model)
    limits = {"model_data_limit": 4 * MATRIX, "host_limit": 37 * MATRIX}
    with twinmem.manage(model, optimizer, device, **limits) as rt:
        # Weights that join later were not counted by `manage`.
        late = torch.optim.SGD([{"params": []}])
        rt.manage_optimizer(late)
        late.add_param_group(
            {
                "params": [
                    nn.Parameter(torch.ones(WIDTH, WIDTH, device=TORCH_DEVICE)) for _ in range(13)
                ]
            }
        )
        late.step()
        torch.manual_seed(1)
        steps(model, optimizer, 1)
        optimizer.zero_grad()
        with pytest.raises(twinmem.HostMemoryError):
            mlp_loss(model)
        # Looking at the state must not take in gradients, for which there is no room.
        for weight in model.parameters():
            weight.grad = torch.ones(weight.shape, device=TORCH_DEVICE)
        assert len(optimizer.state) == len(expected)
        model.zero_grad()
        assert_same_bits(way_out(model, rt, tmp_path), expected)


@pytest.mark.parametrize("policy", ["auto", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("matrices", [3, 4.5, 12])
@pytest.mark.parametrize("make", [adamw, deferred_adamw])
def test_the_least_host_limit_that_manage_takes_trains(device, make, matrices, dtype, policy):
    def manage(host_limit):
        model = mlp().to(dtype)
        optimizer = make(model)
        limits = {"model_data_limit": int(matrices * MATRIX), "host_limit": host_limit}
        return model, optimizer, twinmem.manage(model, optimizer, device, policy=policy, **limits)

    least = 4096
    for _ in range(3):
        try:
            model, optimizer, rt = manage(least)
        except twinmem.HostMemoryError as refusal:
            least = int(re.search(r"at least (\d+) bytes", str(refusal))[1])
        else:
            break
    with rt:
        steps(model, optimizer, 6)
        assert rt.totals.peak_host_bytes <= least


@pytest.mark.emulated
@pytest.mark.parametrize("first", [0, 2], ids=["first step", "later step"])
@pytest.mark.parametrize(
    "make",
    [adamw, sgd, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, nesterov=True, foreach=True)],
)
def test_a_stock_step_that_runs_out_of_memory_can_be_called_again(make, first):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(width, 2 * width) for width in (16, 32, 64, 128)))

    failures = 0

    def run(model, optimizer, rt, free_bytes):
        nonlocal failures
        steps(model, optimizer, first)
        mlp_loss(model).backward()
        try:
            with (
                crowded(rt, free_bytes)
                if isinstance(rt, twinmem.Runtime)
                else contextlib.nullcontext()
            ):
                optimizer.step()
        except torch.OutOfMemoryError as error:
            message = str(error)
        else:
            return
        failures += 1
        assert "smaller batch" not in message
        optimizer.step()

    for free_bytes in range(20_000, 800_000, 60_000):
        device = twinmem.Device("emulated", capacity="4MiB")
        assert_like_plain(device, lambda *a, n=free_bytes: run(*a, n), "all", build, make)
    assert failures >= 4


class Breaks(torch.optim.Optimizer):
    def __init__(self, weights, at):
        super().__init__(weights, {})
        self.at = at

    @torch.no_grad()
    def step(self):
        at, self.at = self.at, None
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if index == at:
                raise torch.OutOfMemoryError("planned")
            weight.sub_(weight.grad)


@pytest.mark.parametrize("at", [0, 3])
def test_an_unknown_step_is_repeated_only_if_it_had_changed_nothing(device, at):
    model = mlp()
    with twinmem.manage(model, optimizer := Breaks(model.parameters(), at), device):
        mlp_loss(model).backward()
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        before = snapshot(model)
        if at > 0:
            with pytest.raises(twinmem.StateError, match="would change them twice"):
                optimizer.step()
            assert_same_bits(snapshot(model), before)
        steps(model, optimizer, 1)
        assert not torch.equal(model[7][0].weight.cpu(), before["7.0.weight"])


@pytest.mark.emulated
@pytest.mark.parametrize(("activations", "rows"), [("resident", 512), ("auto", 2048)])
def test_a_smaller_batch_is_advised_where_activations_fill_the_device(activations, rows):
    model = mlp()
    device = twinmem.Device("emulated", capacity="1MiB")
    with twinmem.manage(model, device=device, activations=activations):
        with pytest.raises(torch.OutOfMemoryError, match=r"iB is activations.*smaller batch"):
            mlp_loss(model, rows=rows)
        mlp_loss(model, rows=8).backward()


@pytest.mark.gpu
def test_a_model_on_the_gpu_may_be_larger_than_the_limit(device):
    free_leftovers()
    limit = device.allocated_bytes + (400 << 20)
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(12)))
    inputs = torch.ones(4, 4096, device="cuda")
    with torch.no_grad():
        expected = model(inputs)
        with twinmem.manage(model, device=device, memory_limit=limit):
            assert device.allocated_bytes <= limit
            assert torch.equal(model(inputs), expected)

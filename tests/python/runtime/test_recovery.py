"""Memory pressure, errors in the user's code, teardown and long runs."""

import contextlib
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import twinmem
from support import (
    DEVICE,
    ON_GPU,
    TORCH_DEVICE,
    assert_same_bits,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twins import (
    adamw,
    assert_like_plain,
    at_each_limit,
    deferred_adamw,
    evicted_model,
    plain_outcome,
    steps,
)

# A GPU's allocator deals in megabytes.
WIDE = 2048 if ON_GPU else 128


def wide_mlp():
    return mlp(8, WIDE)


def feed(model, optimizer, sizes):
    for rows in sizes:
        steps(model, optimizer, 1, lambda m, rows=rows: mlp_loss(m, rows))


@contextlib.contextmanager
def capped(device, spare_bytes, policy="auto", make_optimizer=adamw, **options):
    """A wide model under a memory limit, beside what the process holds anyway."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved() if ON_GPU else device.allocated_bytes
    model = wide_mlp()
    optimizer = make_optimizer(model)
    with twinmem.manage(
        model, optimizer, device, held + spare_bytes, policy=policy, **options
    ) as rt:
        torch.manual_seed(1)
        yield model, optimizer, rt
        assert rt.totals.peak_device_bytes <= held + spare_bytes


with_either_optimizer = pytest.mark.parametrize("make_optimizer", [adamw, deferred_adamw])


@with_either_optimizer
def test_what_fits_under_cpu_fits_under_auto(device, make_optimizer):
    sizes = [2, 2, 2, 2 * WIDE, 2, 2 * WIDE]
    expected = plain_outcome(lambda m, o, _: feed(m, o, sizes), wide_mlp, make_optimizer)

    def fits(spare_bytes, policy):
        with capped(device, spare_bytes, policy, make_optimizer) as (model, optimizer, rt):
            try:
                feed(model, optimizer, sizes)
            except torch.OutOfMemoryError:
                return False
            assert_same_bits(snapshot(model, optimizer), expected)
            return rt.totals.evictions > 0

    low, high = (factor * weight_bytes(wide_mlp()) for factor in (4, 12))
    for _ in range(3 if ON_GPU else 7):
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle, "cpu") else (middle, high)
    assert fits(high, "auto")


def test_a_large_unrelated_tensor_pushes_model_data_out(device):
    size = weight_bytes(wide_mlp())
    expected = plain_outcome(lambda m, o, _: feed(m, o, [2] * 6), wide_mlp)
    with capped(device, 8 * size) as (model, optimizer, rt):
        feed(model, optimizer, [2] * 3)
        assert rt.model_bytes() >= 4 * size
        with device.scope():
            unrelated = torch.empty(6 * size, dtype=torch.uint8, device=TORCH_DEVICE)
        assert rt.model_bytes() <= 2 * size
        feed(model, optimizer, [2] * 3)
        del unrelated
        assert_same_bits(snapshot(model, optimizer), expected)


@with_either_optimizer
@pytest.mark.parametrize("good_steps", [0, 3])
@pytest.mark.parametrize(("activations", "too_many"), [("resident", 2), ("auto", 6)])
def test_a_smaller_batch_works_after_running_out_of_memory(
    device, good_steps, make_optimizer, activations, too_many
):
    def run(model, optimizer, too_many_rows):
        feed(model, optimizer, [2] * good_steps)
        for rows in too_many_rows:
            with pytest.raises(torch.OutOfMemoryError):
                model(torch.ones(rows, WIDE, device=TORCH_DEVICE)).sum().backward()
        feed(model, optimizer, [4] * 4)

    expected = plain_outcome(lambda m, o, _: run(m, o, []), wide_mlp, make_optimizer)
    spare = 2 * weight_bytes(wide_mlp())
    with capped(device, spare, "auto", make_optimizer, activations=activations) as opened:
        model, optimizer, rt = opened
        run(model, optimizer, [8 * WIDE, too_many * WIDE])
        assert rt.last_iteration.steady
        assert_same_bits(snapshot(model, optimizer), expected)


@at_each_limit
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_pins_unwind_after_an_error(device, limit, error):
    def throw(*_):
        raise error

    def run(model, optimizer, rt):
        steps(model, optimizer)
        for register in (
            model[3][1].register_forward_hook,
            model[4][0].weight.register_hook,
            model[5][1].bias.register_post_accumulate_grad_hook,
            optimizer.register_step_pre_hook,
        ):
            with register(throw), pytest.raises(error):
                steps(model, optimizer)
            steps(model, optimizer, 1)
            if isinstance(rt, twinmem.Runtime):
                rt.suspend()
                assert rt.model_bytes() == 0

    assert_like_plain(device, run, limit)


def test_ctrl_c_in_forward_does_not_stand_in_the_way_of_close(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), evicted_model(device) as (model, optimizer, rt):  # noqa: PT012
        before = snapshot(model, optimizer)
        model[3][1].register_forward_hook(interrupt)
        mlp_loss(model)
    assert rt.closed
    assert_same_bits(snapshot(model, optimizer), before)


def threads():
    return len(os.listdir("/proc/self/task"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_managing_and_closing_twenty_times(device):
    expected = plain_outcome(lambda m, o, _: steps(m, o, 20))
    model = mlp()
    optimizer = adamw(model)
    torch.manual_seed(1)
    gc.collect()
    levels = set()
    for _ in range(20):
        with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model) // 2):
            steps(model, optimizer, 1)
        levels.add((device.allocated_bytes, threads()))
    assert len(levels) == 1
    assert "step" not in vars(optimizer)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert_same_bits(snapshot(model, optimizer), expected)


def test_a_model_that_is_dropped_takes_its_runtime_along(device):
    mlp_loss(mlp().to(TORCH_DEVICE)).backward()
    gc.collect()
    before = device.allocated_bytes
    model = mlp()
    optimizer = adamw(model)
    rt = weakref.ref(twinmem.manage(model, optimizer, device, model_data_limit="64KiB"))
    steps(model, optimizer)
    survivor = model[0][0].weight.detach()
    expected = survivor.cpu().clone()
    del model, optimizer
    gc.collect()
    assert rt() is None
    assert torch.equal(survivor.cpu(), expected)
    del survivor
    assert device.allocated_bytes == before


def test_a_data_loader_forks_beside_a_runtime(device):
    rows = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))

    def run(model, optimizer, _):
        steps(model, optimizer)
        for batch in torch.utils.data.DataLoader(rows, 4, num_workers=1):
            steps(model, optimizer, 1, lambda m, batch=batch: m(batch.to(TORCH_DEVICE)).sum())

    assert_like_plain(device, run)


@pytest.mark.emulated
def test_a_forked_worker_that_uses_a_weight_is_told_what_to_do(device):
    with evicted_model(device) as (model, _, _):
        loader = torch.utils.data.DataLoader(
            [0],
            collate_fn=lambda _: model[0][0].weight.sum(),
            num_workers=1,
            multiprocessing_context="fork",
        )
        with pytest.raises(twinmem.StateError, match="spawn"):
            next(iter(loader))


def test_host_memory_is_not_rounded_up_to_a_power_of_two(device):
    model = mlp(4, 513)
    optimizer = adamw(model)
    with twinmem.manage(model, optimizer, device, policy="cpu") as rt:
        steps(model, optimizer, 3)
        assert rt.totals.peak_host_bytes <= 1.15 * 4 * weight_bytes(model)


EXIT = """
import sys, torch, twinmem
device = twinmem.Device(sys.argv[1])
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
rt = twinmem.manage(model, device=device, model_data_limit="64KiB")
for step in range(3):
    rt.end_iteration()
    device.inject_delays(0.02 * (step == 2))
    loss = model(torch.ones(64, device=rt.device)).sum()
    if step < 2:
        loss.backward()
held = rt.use(model[0].weight)
held.__enter__()
sys.exit(7)
"""


def test_exit_with_copies_in_flight():
    ended = subprocess.run(
        [sys.executable, "-Wignore", "-c", EXIT, DEVICE], capture_output=True, check=False
    )
    assert (ended.returncode, ended.stderr) == (7, b"")


def test_two_thousand_changing_iterations_stay_bounded(device):
    device.inject_delays(0)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.5)

    def loss_of(model):
        hidden = torch.randn(int(torch.randint(1, 64, ())), 32).to(TORCH_DEVICE)
        for index in torch.randint(4, (3,)):
            hidden = model[index](hidden)
        return hidden.square().mean()

    def levels(count):
        steps(model, optimizer, count, loss_of)
        gc.collect()
        others = device.allocated_bytes - rt.model_bytes()
        return resident_bytes(), (threads(), others, len(rt.history), rt.totals.peak_host_bytes)

    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model)) as rt:
        (early_bytes, early), (late_bytes, late) = levels(1100), levels(900)
        assert late == early
        assert late_bytes - early_bytes < (4 if ON_GPU else 1) * 2**20
        assert rt.totals.iteration == 2000
        assert rt.totals.evictions > 2000

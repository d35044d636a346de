"""Loops whose iterations differ in their passes, or that have no iterations."""

import random

import pytest
import torch
from torch import nn

import twinmem
from support import (
    TORCH_DEVICE,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    weight_bytes,
)
from twinmem.optim import AdamW

COUNTS = random.Random(0).choices([1, 2, 3], k=24)
each_optimizer = pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW], ids=["own", "stock"])


def step(model, optimizer, passes=1, loss_of=mlp_loss):
    for _ in range(passes):
        loss_of(model).backward()
    if not isinstance(optimizer, AdamW):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def infer(model, passes):
    return torch.stack([mlp_loss(model) for _ in range(passes)]).cpu()


def beside_plain(device, make, kind, loop, **options):
    """Runs `loop` with and without a limit, compares the bits, and returns the history."""
    plain, model = make().to(TORCH_DEVICE), make().to(TORCH_DEVICE)
    reference, optimizer = kind(plain.parameters()), kind(model.parameters())
    torch.manual_seed(1)
    loop(plain, reference)
    limit = weight_bytes(model)
    with twinmem.manage(model, optimizer, device, model_data_limit=limit, **options) as rt:
        torch.manual_seed(1)
        loop(model, optimizer)
        assert_same_bits(snapshot(model, optimizer), snapshot(plain, reference))
        assert rt.totals.peak_model_bytes <= limit
        return rt.history


@each_optimizer
@pytest.mark.parametrize("policy", ["auto", "lru"])
def test_any_number_of_micro_batches_is_steady_under_auto_alone(device, kind, policy):
    def loop(model, optimizer):
        for count in COUNTS:
            step(model, optimizer, count)

    history = beside_plain(device, mlp, kind, loop, policy=policy)
    changed = [history[i].steady for i in range(14, len(COUNTS)) if COUNTS[i] != COUNTS[i - 1]]
    assert set(changed) == {policy == "auto"}


@each_optimizer
def test_generations_of_any_length_between_steps_are_steady(device, kind):
    def loop(model, optimizer):
        for count in COUNTS[:16]:
            prompt = torch.tensor([[5, 6, 7]], device=TORCH_DEVICE)
            model.generate(prompt, max_new_tokens=count, min_new_tokens=count)
            step(model, optimizer, loss_of=llama_loss)

    assert all(stats.steady for stats in beside_plain(device, llama, kind, loop)[10:])


@each_optimizer
@pytest.mark.parametrize("event", ["evaluation", "reading the weights", "a short step"])
def test_one_odd_iteration_leaves_the_next_ones_their_plan(device, kind, event):
    def loop(model, optimizer):
        for i in range(11):
            if i == 7 and event == "evaluation":
                infer(model, 5)
            if i == 7 and event == "reading the weights":
                snapshot(model)
            step(model, optimizer, 1 if i == 7 and event == "a short step" else 2)

    assert all(stats.steady for stats in beside_plain(device, mlp, kind, loop)[8:])


def test_an_evaluation_that_comes_again_is_timed_too(device):
    model = mlp().to(TORCH_DEVICE)
    optimizer = AdamW(model.parameters())
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model)) as rt:
        for _ in range(2):
            for _ in range(5):
                step(model, optimizer)
            plain = rt.trace
            infer(model, 3)
            step(model, optimizer)
        assert len(rt.trace.uses) > len(plain.uses)
        assert sum(rt.trace.period_seconds) > 0


@pytest.mark.parametrize("calls", ["the model", "its parts in turn"])
def test_inference_needs_no_end_of_an_iteration(device, calls):
    model = mlp(layers=16).to(TORCH_DEVICE)
    inputs = torch.randn(8, 64).to(TORCH_DEVICE)
    with torch.no_grad():
        expected = model(inputs)
        size = weight_bytes(model)
        with twinmem.manage(model, device=device, model_data_limit=size // 2) as rt:

            def moved_by(passes):
                before = rt.totals.move_volume
                for _ in range(passes):
                    values = inputs
                    for part in [model] if calls == "the model" else model:
                        values = part(values)
                    assert torch.equal(values, expected)
                return (rt.totals.move_volume - before) / passes

            moved_by(2)
            assert rt.warmup
            moved_by(20)
            assert not rt.warmup
            # With no plan, each weight would be evicted just before its next use.
            assert size / 2 <= moved_by(10) < size * 3 / 4
            assert rt.history == []
            assert twinmem.replay(rt.trace).move_volume == moved_by(10)


@pytest.mark.emulated
def test_the_cpu_share_of_steps_that_differ_comes_from_the_rates_and_stays():
    model = mlp(layers=10, width=1024).bfloat16()
    optimizer = AdamW(model.parameters())
    slow_link = twinmem.Device("emulated", bytes_per_second=4e8)
    shares = []
    with twinmem.manage(model, optimizer, slow_link, model_data_limit="64MB"):
        while optimizer._core.tuning and len(shares) < 30:
            rows = 2 if len(shares) % 2 else 16
            step(model, optimizer, loss_of=lambda model, rows=rows: mlp_loss(model, rows))
            shares.append(optimizer.cpu_share)
        assert not optimizer._core.tuning
    assert shares[-1] > 0
    assert set(shares) == {0, shares[-1]}

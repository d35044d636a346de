"""Loops whose iterations differ in their passes, or that have no iterations."""

import contextlib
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


def test_two_optimizers_in_turn_are_steady(device):
    """As in a GAN, whose critic takes three steps for each of the generator's."""

    def run(manage):
        pair = nn.ModuleList([mlp(), mlp()]).to(TORCH_DEVICE)
        generator, critic = pair
        optimizers = [torch.optim.AdamW(each.parameters()) for each in pair]
        limit = weight_bytes(pair)
        with manage(pair, device=device, model_data_limit=limit) as rt:
            for optimizer in optimizers if rt else []:
                rt.manage_optimizer(optimizer)
            for i in range(40):
                turn = int(i % 4 != 3)
                with torch.set_grad_enabled(turn == 0):
                    made = generator(torch.randn(8, 64).to(TORCH_DEVICE))
                pair.zero_grad()
                critic(made).square().mean().backward()
                optimizers[turn].step()
            return snapshot(pair), rt and rt.history

    expected, _ = run(lambda *_, **__: contextlib.nullcontext())
    weights, history = run(twinmem.manage)
    assert_same_bits(weights, expected)
    assert all(stats.steady for stats in history[-6:])


@each_optimizer
def test_random_counts_move_little_more_than_regular_loops_and_replay_agrees(device, kind):
    def moved_by(counts):
        model = mlp().to(TORCH_DEVICE)
        optimizer = kind(model.parameters())
        with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model)) as rt:
            for count in counts:
                step(model, optimizer, count)
            return [stats.move_volume for stats in rt.history], rt.trace

    regular = {count: moved_by([count] * 7)[0][-1] for count in (1, 2, 3)}
    moved, trace = moved_by(COUNTS[:16] * 3)
    assert sum(moved[-32:]) <= 1.1 * sum(regular[count] for count in COUNTS[:16] * 2)
    assert len(trace.recent) == 32
    assert twinmem.replay(trace).move_volume == pytest.approx(sum(moved[-32:]) / 32, rel=0.01)


@pytest.mark.emulated
def test_smaller_batches_get_the_room_that_they_leave(device):
    def moved_by(rows):
        model = mlp(layers=12, width=128)
        optimizer = AdamW(model.parameters())
        options = {"memory_limit": "4MiB", "activations": "resident"}
        with twinmem.manage(model, optimizer, device, **options) as rt:
            for each in rows:
                step(model, optimizer, loss_of=lambda model, each=each: mlp_loss(model, each))
            assert rt.last_iteration.steady
            assert twinmem.replay(rt.trace).move_volume == rt.last_iteration.move_volume
            return rt.last_iteration.move_volume

    assert moved_by([128] * 5 + [2] * 9) == moved_by([2] * 6) == 0 < moved_by([2] * 5 + [128] * 6)


@pytest.mark.emulated
@pytest.mark.parametrize("loop", ["sizes vary", "generation comes between"])
def test_the_cpu_share_of_steps_that_differ_settles(loop):
    model = mlp(layers=6, width=1024).bfloat16()
    optimizer = AdamW(model.parameters())
    slow_link = twinmem.Device("emulated", bytes_per_second=4e8)
    with twinmem.manage(model, optimizer, slow_link, model_data_limit="18MB") as rt:
        for count in COUNTS * 3:
            if loop == "generation comes between":
                infer(model, count)
            step(model, optimizer, loss_of=lambda model, count=count: mlp_loss(model, 4 * count))
            if not optimizer._core.tuning:
                break
        assert not optimizer._core.tuning
        assert rt.history[0].cpu_share > 0
        assert rt.last_iteration.cpu_share == optimizer.cpu_share

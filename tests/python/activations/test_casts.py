"""Autocast over fp32 weights holds no cast copy of the whole model."""

import pytest
import torch
from torch import nn

import twinmem
from support import (
    ON_GPU,
    TORCH_DEVICE,
    assert_same_bits,
    free_leftovers,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    weight_bytes,
)
from twins import assert_like_plain, deferred_adamw, outcome, plain_outcome, sgd, steps


def autocast():
    return torch.autocast(TORCH_DEVICE.type, torch.bfloat16)


def cast_loss(model):
    with autocast():
        return mlp_loss(model)


@pytest.mark.parametrize("training", [True, False])
def test_a_limit_below_the_cast_copy_is_enough(device, training):
    def build():
        return mlp(48, 2048 if ON_GPU else 128)

    def run(model, optimizer, _):
        if training:
            steps(model, optimizer, 2, cast_loss)
        with torch.no_grad():
            yield cast_loss(model)

    expected = plain_outcome(run, build, sgd)
    free_leftovers()
    model = build()
    optimizer, limit = sgd(model), device.allocated_bytes + weight_bytes(model) * 2 // 5
    with twinmem.manage(model, optimizer, device, limit) as rt:
        assert_same_bits(outcome(run, model, optimizer, rt), expected)


def test_a_weight_that_is_used_twice_adds_its_gradients_as_in_plain_pytorch(device):
    def build():
        blocks = mlp(3)
        return nn.Sequential(*blocks, *blocks)

    def run(model, optimizer, _):
        steps(model, optimizer, 2, cast_loss)

    assert_like_plain(device, run, "activations", build, sgd)


@pytest.mark.parametrize("optimizer", [sgd, deferred_adamw])
def test_copies_keep_their_old_values_when_the_weights_change(device, optimizer):
    def run(model, optimizer, _):
        loss = cast_loss(model)
        model[3][0].weight.data.mul_(2)
        loss.backward()
        optimizer.step()
        # Autocast's cache goes on handing out the copies from before each step.
        with autocast():
            steps(model, optimizer, 2)
        steps(model, optimizer, 1, cast_loss)

    assert_like_plain(device, run, "activations", optimizer=optimizer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing(device, reentrant):
    def build():
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def run(model, optimizer, _):
        for _ in range(3):
            with autocast():
                loss = llama_loss(model)
            loss.backward()
            optimizer.step()

    assert assert_like_plain(device, run, "activations", build).totals.kept_bytes > 0

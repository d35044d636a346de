"""Lasting device memory that twinmem cannot move gets one warning, and optimizers are found."""

import gc
import os
import warnings

import pytest
import torch
from torch import nn
from torch.testing._internal.logging_tensor import LoggingTensor
from torch.testing._internal.two_tensor import TwoTensor

import twinmem
from support import TORCH_DEVICE, WIDTH, mlp, mlp_loss
from twins import adamw, assert_like_plain, deferred_adamw, sgd, steps


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if "twinmem" in each.filename.split(os.sep)]


class KeepsLists(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["history"] = [torch.ones(256, device=weight.device)]


def test_state_in_lists(device):
    model = mlp(2)
    with twinmem.manage(model, optimizer := KeepsLists(model.parameters(), {}), device):
        (message,) = warnings_of(lambda: steps(model, optimizer, 9))
    assert message.startswith("The state of KeepsLists keeps 8.00 KiB on the device")


@pytest.mark.parametrize("make", [adamw, deferred_adamw, sgd])
def test_an_ordinary_loop_gets_no_warning(device, make):
    model = mlp(2)
    with twinmem.manage(model, optimizer := make(model), device):
        assert not warnings_of(lambda: steps(model, optimizer, 9))


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_was_never_passed(device, fused):
    """A fused step does not raise the versions of the weights."""
    model = mlp(2)
    with twinmem.manage(model, device=device):
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        assert not warnings_of(lambda: steps(model, optimizer, 4))
        (message,) = warnings_of(lambda: steps(model, optimizer, 5))
    assert "no iteration has ended, so optimizer state (67.00 KiB) stays" in message


def step_in_hooks(model):
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        weight.grad = None

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    return optimizers.values()


def test_optimizers_in_gradient_hooks(device):
    model = mlp(2)
    with twinmem.manage(model, device=device):
        step_in_hooks(model)
        (message,) = warnings_of(lambda: [mlp_loss(model).backward() for _ in range(9)])
    assert "(of 8 Adam) keeps 67.00 KiB on the device. Pass each" in message


def test_optimizers_in_gradient_hooks_can_be_managed_with_few_collections(device, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))

    def run(model, _, rt):
        for optimizer in step_in_hooks(model):
            rt.manage_optimizer(optimizer)
        assert not warnings_of(lambda: [mlp_loss(model).backward() for _ in range(3)])

    assert_like_plain(device, run, optimizer=lambda _: torch.optim.SGD([{"params": []}]))
    assert len(collections) <= 5


def test_a_subclass_that_is_assigned_later(device):
    model = mlp(2)
    with twinmem.manage(model, optimizer := sgd(model), device):
        steps(model, optimizer)
        values = [torch.ones(WIDTH, WIDTH, device=TORCH_DEVICE) for _ in range(3)]
        model.movable = nn.Parameter(TwoTensor(*values[:2]), requires_grad=False)
        model.spare = nn.Parameter(LoggingTensor(values[2]), requires_grad=False)
        (message,) = warnings_of(lambda: steps(model, optimizer, 9))
    assert message.startswith(
        "The weight class LoggingTensor (spare) keeps 16.00 KiB on the device"
    )


@pytest.mark.parametrize("kept", [False, True])
def test_a_view_from_before_manage_is_named(device, capfd, kept):
    model = mlp(2).to(TORCH_DEVICE)
    views = [model[1][0].weight[:2]] if kept else []
    twinmem.manage(model, device=device).close()
    assert capfd.readouterr().err.count("1.0.weight gets new memory") == len(views)


def test_an_optimizer_whose_first_parameter_is_outside_the_model(device):
    model, scale = mlp(2), nn.Parameter(torch.ones((), device=TORCH_DEVICE))
    with twinmem.manage(model, device=device) as rt:
        optimizer = twinmem.optim.AdamW([scale, *model.parameters()])
        steps(model, optimizer, 4, lambda model: scale * mlp_loss(model))
        assert len(rt.history) == 4


@pytest.mark.parametrize("limit", ["all", "half"])
def test_foreach_sgd_with_a_late_first_gradient(device, limit):
    def run(model, optimizer, _):
        for depth in (6, 7, 8):
            steps(model, optimizer, 1, lambda model, depth=depth: mlp_loss(model[:depth]))

    def make(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)

    assert_like_plain(device, run, limit, lambda: mlp().bfloat16(), make)

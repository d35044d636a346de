"""Weights, gradients and state that are views of one buffer, made after `manage`."""

import copy

import pytest
import torch
from torch import nn

import twinmem
from ranks import on_ranks
from support import DEVICE, TORCH_DEVICE, assert_same_bits, mlp, mlp_loss, snapshot, weight_bytes
from twins import assert_like_plain, deferred_adamw, evicted_model, sgd, steps

with_either_optimizer = pytest.mark.parametrize("limit", ["half", "deferred"])


def views_like(weights):
    flat = torch.zeros(sum(weight.numel() for weight in weights), device=TORCH_DEVICE)
    parts = flat.split([weight.numel() for weight in weights])
    return flat, [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def flatten_weights(model):
    flat = torch.cat([weight.detach().flatten().clone() for weight in model.parameters()])
    nn.utils.vector_to_parameters(flat, model.parameters())
    return flat


@with_either_optimizer
@pytest.mark.parametrize("after_forward", [False, True])
@pytest.mark.parametrize("count", [1, 8])
def test_gradients_stay_views_of_their_buffer(device, limit, after_forward, count):
    def run(model, optimizer, _):
        weights = list(model.parameters())[:count]
        flat, views = views_like(weights)
        for _ in range(3):
            loss = mlp_loss(model) if after_forward else None
            flat.zero_()
            for weight, view in zip(weights, views, strict=True):
                weight.grad = view
            (loss or mlp_loss(model)).backward()
            flat.mul_(0.5)
            optimizer.step()
            yield flat

    assert_like_plain(device, run, limit, optimizer=sgd)


@with_either_optimizer
def test_weights_stay_views_of_their_buffer(device, limit):
    def run(model, optimizer, _):
        steps(model, optimizer)
        flat = flatten_weights(model[:2])
        steps(model, optimizer)
        flat.mul_(0.5)
        steps(model, optimizer)
        yield flat

    assert_like_plain(device, run, limit)


def test_state_stays_views_of_its_buffer(device):
    def run(model, optimizer, _):
        weights = list(model[:2].parameters())
        flat, views = views_like(weights)
        for weight, view in zip(weights, views, strict=True):
            optimizer.state[weight]["momentum_buffer"] = view
        for _ in range(3):
            steps(model, optimizer, 1)
            yield flat.mul_(0.5)

    assert_like_plain(device, run, optimizer=sgd)


@pytest.mark.parametrize("make_optimizer", [sgd, deferred_adamw])
def test_the_parts_are_managed_once_the_buffer_is_dropped(device, make_optimizer, capfd):
    model = mlp()
    optimizer = make_optimizer(model)
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model) // 2) as rt:
        steps(model, optimizer)
        flat = flatten_weights(model)
        steps(model, optimizer)
        assert not any(map(rt._core.holds, model.parameters()))
        assert capfd.readouterr().err.count("is a view of a buffer") == 1
        del flat
        steps(model, optimizer, 1)
        assert all(map(rt._core.holds, model.parameters()))


@pytest.mark.parametrize("make_optimizer", [sgd, deferred_adamw])
def test_a_weight_that_is_never_used_holds_up_no_other(device, make_optimizer):
    model = mlp()
    optimizer = make_optimizer(model[:-1])
    with twinmem.manage(model, optimizer, device) as rt:
        flatten_weights(model)
        steps(model[:-1], optimizer, 1)
        assert all(map(rt._core.holds, model.parameters()))


def test_small_parts_are_managed_with_one_that_is_most_of_their_buffer(device):
    model = mlp(2, width=8).append(nn.Linear(8, 64))
    with twinmem.manage(model, device=device) as rt:
        flatten_weights(model)
        mlp_loss(model)
        assert all(map(rt._core.holds, model.parameters()))


def test_a_gradient_that_is_a_view_of_a_whole_tensor_is_managed(device):
    with evicted_model(device) as (model, optimizer, rt):
        weight = model[0][0].weight
        weight.grad = (weight.grad.flatten() * 2).view_as(weight)
        optimizer.step()
        assert rt._core.holds(weight.grad)


def test_parts_that_overlap_stay_tied(device):
    with evicted_model(device) as (model, _, rt):
        first, second = model[0][0].bias, model[1][0].bias
        flat = torch.zeros(8 * len(first), device=TORCH_DEVICE)
        first.data, second.data = flat[: len(first)], flat[1 : len(first) + 1]
        del flat
        with torch.no_grad():
            mlp_loss(model)
            first.fill_(1)
        assert rt._core.holds(first)
        assert second.sum() == len(first) - 1


def replicated(group, make_optimizer, set_to_none):
    def train(model, optimizer):
        torch.manual_seed(group.rank())
        # Each large gradient is most of a bucket.
        wrapped = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True, bucket_cap_mb=0.01
        )
        for _ in range(4):
            optimizer.zero_grad(set_to_none)
            mlp_loss(wrapped).backward()
            optimizer.step()
        return snapshot(model, optimizer)

    model = mlp()
    plain = copy.deepcopy(model).to(TORCH_DEVICE)
    optimizer = make_optimizer(model)
    with twinmem.manage(model, optimizer, DEVICE, model_data_limit=weight_bytes(model) * 2) as rt:
        assert_same_bits(train(model, optimizer), train(plain, make_optimizer(plain)))
    return rt.totals.evictions


def adamw(model):
    return torch.optim.AdamW(model.parameters(), amsgrad=True)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("make_optimizer", [adamw, deferred_adamw])
def test_replicas_whose_gradients_are_views_of_buckets(make_optimizer, set_to_none):
    assert min(on_ranks(2, replicated, make_optimizer, set_to_none)) > 0

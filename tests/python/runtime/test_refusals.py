"""What cannot work under a runtime says so, names the way out, and changes nothing."""

import gc

import pytest
import torch
from torch import nn

import twinmem
from support import TORCH_DEVICE, WIDTH, assert_same_bits, mlp, needs_torchscript, snapshot
from twins import evicted_model, steps


@needs_torchscript
def test_scripting_a_managed_model_names_the_way_out(device):
    with evicted_model(device) as (model, _, _), pytest.raises(AttributeError, match="before man"):
        torch.jit.script(model)
    inputs = torch.randn(2, WIDTH)
    assert torch.equal(torch.jit.script(model)(inputs), model(inputs))


def test_an_op_that_needs_more_than_the_limit_names_its_tensors(device):
    with evicted_model(device) as (model, optimizer, _):
        before = snapshot(model, optimizer)
        with pytest.raises(twinmem.OutOfMemoryError, match=r"Raise it to at least.*0\.weight"):
            torch.stack([block[0].weight for block in model])
        assert_same_bits(snapshot(model, optimizer), before)


def test_a_forgotten_optimizer_is_pointed_out(device):
    model = mlp(2)
    optimizer = torch.optim.SGD(model.parameters())
    with twinmem.manage(model, device=device), pytest.warns(match="manage_optimizer") as warned:
        steps(model, optimizer, 8)
    assert len(warned) == 1


def test_swapping_tensors_is_refused_until_the_runtime_is_closed(device):
    other = torch.zeros(WIDTH, WIDTH)
    with evicted_model(device) as (model, optimizer, _):
        before, weight = snapshot(model, optimizer), model[0][0].weight
        weight.no_decay = True
        for tensor in (weight, weight.grad, optimizer.state[weight]["exp_avg"]):
            with pytest.raises(twinmem.StateError, match=r"0\.0\.weight.*Assign its \.data"):
                torch.utils.swap_tensors(other, tensor)
        with pytest.raises(RuntimeError, match="Cannot swap t1"):
            torch.utils.swap_tensors.__wrapped__(weight, other)
        assert (type(weight), vars(weight)) == (nn.Parameter, {"no_decay": True})
        assert_same_bits(snapshot(model, optimizer), before)
        torch.utils.swap_tensors(ones := torch.ones(WIDTH, WIDTH), other)
        assert not ones.any()
    torch.utils.swap_tensors(weight, other)
    assert model[0][0].weight.all()


def test_the_last_close_gives_pytorch_its_own_swap_back(device):
    gc.collect()
    first, second = (twinmem.manage(nn.Linear(2, 2), device=device) for _ in range(2))
    original = torch.utils.swap_tensors.__wrapped__
    first.close()
    assert torch.utils.swap_tensors is not original
    second.close()
    assert torch.utils.swap_tensors is original


@pytest.mark.parametrize("kind", [torch.optim.AdamW, twinmem.optim.AdamW])
def test_close_leaves_an_optimizer_its_own_methods_and_no_hooks(device, kind):
    model = nn.Linear(2, 2)
    optimizer = kind(model.parameters())
    with twinmem.manage(model, optimizer, device):
        model(torch.ones(2, device=TORCH_DEVICE)).sum().backward()
        optimizer.step()
    assert not [name for name, value in vars(optimizer).items() if callable(value)]
    assert not [name for name, value in vars(optimizer).items() if "hooks" in name and value]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_is_refused(device):
    with evicted_model(device) as (model, optimizer, _):
        inputs = torch.randn(WIDTH, WIDTH, device=TORCH_DEVICE)
        with (
            pytest.raises(twinmem.StateError, match="CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            model(inputs)
        steps(model, optimizer)

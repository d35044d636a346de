"""Inductor's kernels take raw pointers. Each graph must still count as an op."""

import io

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import twinmem
from ranks import on_ranks
from support import (
    DEVICE,
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    mlp,
    mlp_loss,
    needs_torchscript,
    snapshot,
)
from twinmem._leaves import leaves
from twins import assert_like_plain, deferred_adamw, evicted_model, sgd, steps

MATRIX = 4 * WIDTH * WIDTH
shrink = torch.compile(lambda weight: weight.mul_(0.5).add_(0.01))
head_loss = torch.compile(lambda x, weight: (x[:, None, :] * weight).sum(-1).square().mean())


def matrices(count=8):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))


def inputs():
    return torch.randn(4, WIDTH).to(TORCH_DEVICE)


def writes(model, optimizer, _):
    for _ in range(3):
        steps(model, optimizer, 1)
        with torch.no_grad():
            model(inputs())
            for weight in model.parameters():
                shrink(weight)


def reads_in_a_loss(model, optimizer, _):
    steps(model, optimizer, 4, lambda model: head_loss(model[:7](inputs()), model[7].weight))


@pytest.mark.parametrize("limit", ["half", "deferred"])
@pytest.mark.parametrize("run", [writes, reads_in_a_loss])
def test_a_compiled_function_outside_any_unit(device, run, limit):
    assert_like_plain(device, run, limit, matrices, sgd)


def average_of(weights, means):
    for weight, mean in zip(weights, means, strict=True):
        mean.mul_(0.5).add_(weight)


def test_a_graph_that_only_reads_may_take_more_than_the_limit(device):
    average = torch.compile(average_of)

    def run(model, optimizer, _):
        means = [torch.zeros(WIDTH, WIDTH, device=TORCH_DEVICE) for _ in model]
        for _ in range(3):
            steps(model, optimizer, 1)
            with torch.no_grad():
                average(list(model.parameters()), means)
        return means

    assert_like_plain(device, run, "deferred", matrices)


def test_a_graph_that_writes_more_than_the_limit_is_refused(device):
    model = matrices()
    others = [torch.ones(WIDTH, WIDTH, device=TORCH_DEVICE) for _ in model]
    expected = snapshot(model)
    with twinmem.manage(model, device=device, model_data_limit=4 * MATRIX), torch.no_grad():
        with pytest.raises(twinmem.OutOfMemoryError, match="a compiled graph takes too many"):
            torch.compile(average_of)(others, list(model.parameters()))
        assert_same_bits(snapshot(model), expected)


def test_the_compiled_step_of_torchao(device):
    AdamW8bit = pytest.importorskip("torchao.optim").AdamW8bit

    def run(model, optimizer, _):
        steps(model, optimizer, 3)
        for weight in model.parameters():
            state = optimizer.state.pop(weight)
            yield from leaves(state["exp_avg"]) + leaves(state["exp_avg_sq"])

    rt = assert_like_plain(device, run, "half", matrices, lambda m: AdamW8bit(m.parameters(), 0.01))
    assert rt.last_iteration.h2d_bytes_by_kind["optimizer_state"] > 0


@pytest.mark.parametrize("build", [lambda: matrices(4), lambda: mlp(4)], ids=["layers", "blocks"])
def test_compiling_the_whole_model_compiles_each_block(device, build):
    torch.compiler.reset()
    graphs, calls = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *tensors: calls.append(graph) or graph(*tensors)

    def run(model, optimizer, _):
        steps(torch.compile(model, backend=backend), optimizer, 3)

    model = build()
    with twinmem.manage(model, optimizer := sgd(model), device, model_data_limit=3 * MATRIX):
        run(model, optimizer, None)
        assert len(calls) == 4 * 3
        torch.save(model, file := io.BytesIO())
    assert not any("forward" in vars(module) for module in model.modules())
    copy = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(copy(x := inputs()), model.to(TORCH_DEVICE)(x))
    assert_like_plain(device, run, 3 * MATRIX, build, sgd)


def test_fullgraph_says_what_to_do(device):
    torch.compiler.reset()
    with evicted_model(device) as (model, _, _):
        whole = torch.compile(model, fullgraph=True, backend="eager")
        with pytest.raises(Exception, match=r"twinmem fetches .* wrap each block"):
            mlp_loss(whole)


def by_torch_save(model):
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def by_torchscript(model):
    torch.jit.save(model, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue())).state_dict()


def by_safetensors(model):
    return load(save(dict(model.named_parameters())))


@pytest.mark.parametrize("cpu_share", [0, 1])
@pytest.mark.parametrize("saved", [by_torch_save, by_torchscript, by_safetensors])
@needs_torchscript
def test_savers_that_read_raw_storages_get_current_values(device, saved, cpu_share):
    model = torch.jit.script(mlp())
    optimizer = twinmem.optim.AdamW(model.parameters(), lr=0.1, cpu_share=cpu_share)
    with twinmem.manage(model, optimizer, device, model_data_limit=6 * MATRIX):
        steps(model, optimizer)
        optimizer.zero_grad()
        actual = {name: value.detach().cpu() for name, value in saved(model).items()}
        assert_same_bits(actual, snapshot(model))


def compiles_on_a_rank(group):
    outcomes = []
    for compiled in (True, False):
        model = matrices()
        optimizer = deferred_adamw(model)
        rt = twinmem.manage(model, optimizer, DEVICE, None, 12 * MATRIX, process_group=group)
        torch.manual_seed(group.rank())
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            reads_in_a_loss(model, optimizer, rt)
            if compiled:
                with pytest.raises(twinmem.StateError, match="only this rank's share"):
                    torch.compile(lambda gradient: gradient.abs().max())(model[0].weight.grad)
            with torch.no_grad():
                shrink(model[7].weight)
        outcomes.append(rt.whole_state_dict(None))
        rt.close()
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-4)


def test_compiled_code_on_sharded_weights():
    on_ranks(2, compiles_on_a_rank)

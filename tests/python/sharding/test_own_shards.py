"""ShardedTensor, ShardedParam, and the examples of a loop that owns its shards."""

import contextlib
import io
import re
import subprocess

import pytest
import torch

import twinmem
from ranks import example, on_ranks
from support import DEVICE
from twinmem import ShardedParam, ShardedTensor, TensorState


def test_a_sharded_param_registers_in_one_call_and_moves_like_any_tensor(device):
    param = ShardedParam(torch.nn.Parameter(torch.ones(2, 3)), name="w")
    manager = twinmem.StatefulTensorManager(device, "cuda")
    param.register_with(manager)
    assert param.saved_grad.state is TensorState.FREE
    assert param.memory_usage() == (0, 24)

    param.data.shard(1, 4)
    param.saved_grad.payload_reset(torch.ones(2))
    twinmem.move_inline(param.data, device)
    assert param.memory_usage() == (8, 8)
    assert (manager.ledger.bytes("device"), manager.ledger.bytes("host")) == (8, 8)
    twinmem.tensor_move(param.saved_grad, param.data)
    twinmem.move_to_cpu(param.data)
    assert twinmem.memory_usage(param.data) == param.memory_usage() == (0, 8)

    data = param.data
    assert data.is_sharded
    assert (data.origin_shape, data.origin_numel, data.origin_dtype) == ((2, 3), 6, torch.float32)
    data.unshard(torch.arange(8.0))
    assert data.payload.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(twinmem.StateError, match="another manager"):
        param.register_with(twinmem.StatefulTensorManager(device))


def test_a_rank_beyond_the_last_element_gets_zeros():
    tensor = ShardedTensor(torch.ones(5))
    tensor.shard(3, 4)
    assert tensor.payload.tolist() == [0, 0]


def plain_losses(iterations):
    """What the examples compute, by autograd in one process."""
    torch.manual_seed(0)
    weights = [(torch.randn(125, 125) / 125).requires_grad_() for _ in range(6)]
    rows, optimizer, losses = torch.randn(32, 125), torch.optim.SGD(weights, 0.5), []
    for _ in range(iterations):
        x = rows
        for weight in weights:
            x = x + torch.tanh(x @ weight)
        loss = (x - rows / 2).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_output(text):
    lines = re.findall(r"iteration \d: loss ([\d.]+), moved (\d+) bytes", text)
    assert [float(loss) for loss, _ in lines] == pytest.approx(plain_losses(5), abs=1e-4)
    moved = [int(volume) for _, volume in lines]
    assert 0 < moved[-1] == moved[-2]


def runs_the_example(group):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example("own_shards").train(twinmem.Device(DEVICE), group, 5)
    return printed.getvalue()


def test_the_python_example():
    for text in on_ranks(2, runs_the_example):
        check_output(text)


def test_the_cpp_example(build_dir, tmp_path):
    program = build_dir / "tests" / "own_shards"
    if not program.exists():
        pytest.skip("needs the programs that `make test` builds")
    processes = [
        subprocess.Popen(
            [program, str(rank), "2", tmp_path / "meeting", DEVICE],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for process in processes:
            check_output(process.communicate(timeout=120)[0])
    finally:
        for process in processes:
            process.kill()

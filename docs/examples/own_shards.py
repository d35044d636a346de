"""A training loop that owns its shards and its collectives. twinmem only places the shards.

torchrun --standalone --nproc-per-node 2 own_shards.py
"""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

import twinmem
from twinmem import ShardedParam, StatefulTensor, StatefulTensorManager, TensorState

LAYERS, WIDTH, ROWS, RATE = 6, 125, 32, 0.5


class FurthestFirst(twinmem.PlacementPolicy):
    """Evicts what is needed last. Until the first iteration has shown that, what was used first."""

    def evict(self, request: twinmem.EvictionRequest) -> list[int]:
        return [c.id for c in sorted(request.candidates, key=lambda c: (-c.next_use, c.last_use))]


class Loop:
    """Teaches residual layers, x + tanh(x W), to give back half of their input."""

    def __init__(self, device: twinmem.Device, group: dist.ProcessGroup) -> None:
        self.group, self.ranks = group, group.size()
        self.params = [
            ShardedParam(torch.randn(WIDTH, WIDTH) / WIDTH, name=f"layer{i}") for i in range(LAYERS)
        ]
        for param in self.params:
            param.data.shard(group.rank(), self.ranks)
        # Room for four shards, where weights and gradients take twelve.
        limit = 4 * self.params[0].data.bytes
        self.manager = StatefulTensorManager(device, FurthestFirst(), model_data_limit=limit)
        for param in self.params:
            param.register_with(self.manager)

    @contextlib.contextmanager
    def computing(
        self, tensor: StatefulTensor, after: TensorState, read_only: bool = True
    ) -> Iterator[torch.Tensor]:
        """The payload, on the device for as long as the block runs."""
        tensor.trans_state(TensorState.COMPUTE, read_only=read_only)
        self.manager.adjust_layout()
        assert tensor.payload is not None
        yield tensor.payload
        tensor.trans_state(after)

    def gather(self, param: ShardedParam, after: TensorState) -> torch.Tensor:
        with self.computing(param.data, after) as shard:
            whole = shard.new_empty(shard.numel() * self.ranks)
            dist.all_gather_into_tensor(whole, shard, self.group)
        return whole[: param.data.origin_numel].view(param.data.origin_shape)

    def save_mean_gradient(self, param: ShardedParam, gradient: torch.Tensor) -> None:
        padding = -gradient.numel() % self.ranks
        padded = torch.nn.functional.pad(gradient.flatten() / self.ranks, (0, padding))
        shard = padded.new_empty(padded.numel() // self.ranks)
        dist.reduce_scatter_tensor(shard, padded, group=self.group)
        param.saved_grad.payload_reset(shard)

    def iterate(self, x: torch.Tensor) -> float:
        target = x / 2
        saved = []
        for param in self.params:
            branch = torch.tanh(x @ self.gather(param, TensorState.HOLD_AFTER_FWD))
            saved.append((x, branch))
            x = x + branch
        loss = (x - target).square().mean()

        dx = 2 * (x - target) / x.numel()
        for param, (x, branch) in zip(reversed(self.params), reversed(saved), strict=True):
            inner = dx * (1 - branch.square())
            dx = dx + inner @ self.gather(param, TensorState.HOLD_AFTER_BWD).T
            self.save_mean_gradient(param, x.T @ inner)

        for param in self.params:
            with (
                self.computing(param.saved_grad, TensorState.FREE) as gradient,
                self.computing(param.data, TensorState.HOLD, read_only=False) as shard,
            ):
                shard.sub_(gradient, alpha=RATE)
        dist.all_reduce(loss, group=self.group)
        return loss.item() / self.ranks


def train(device: twinmem.Device, group: dist.ProcessGroup, iterations: int) -> None:
    torch.manual_seed(0)
    loop = Loop(device, group)
    rows = torch.randn(ROWS, WIDTH).tensor_split(group.size())[group.rank()]
    for iteration in range(iterations):
        with device.scope():
            loss = loop.iterate(rows.to(device.torch_device))
        print(
            f"rank {group.rank()} iteration {iteration}: loss {loss:.4f}, "
            f"moved {loop.manager.cpu_gpu_move_volume} bytes",
            flush=True,
        )
        loop.manager.end_iteration()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=5)
    iterations = parser.parse_args().iterations
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    assert dist.group.WORLD is not None
    train(twinmem.Device("auto"), dist.group.WORLD, iterations)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""What sharding costs by itself: NCCL with one rank against the same runtime unsharded.

One rank still fills, gathers and reduce-scatters every chunk. Only the time on the wire is missing.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

import shapes
import twinmem
from harness import Result, in_own_process, report, seconds_per_call


def measure(shape: str, tokens: list[int], steps: int, sharding: twinmem.Sharding | None) -> Result:
    group = None
    if sharding is not None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
    model = shapes.llama(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    rt = twinmem.manage(model, optimizer, device="cuda", process_group=group, sharding=sharding)
    losses = []

    def step(batch: torch.Tensor) -> None:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    result: Result = {"step_seconds": {}}
    for count in tokens:
        call = functools.partial(step, shapes.batches(1, count)[0])
        seconds_per_call(call, 2)
        times = [seconds_per_call(call, 1) for _ in range(steps)]
        result["step_seconds"][count] = statistics.median(times)
    result |= {"last_loss": losses[-1].item(), "move_volume": rt.history[-1].move_volume}
    if isinstance(rt, twinmem.ShardedRuntime):
        stats = rt.rank_stats()
        result |= {
            "chunk_bytes": rt.chunk_bytes,
            "gathered_bytes": stats.gathered_bytes,
            "reduced_bytes": stats.reduced_bytes,
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="3B")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384], help="per step")
    parser.add_argument("--steps", type=int, default=3, help="timed, after two that are not")
    parser.add_argument("--keep-gathered", action="store_true")
    parser.add_argument("--same-path", action="store_true")
    options = parser.parse_args()
    run = functools.partial(measure, options.shape, options.tokens, options.steps)
    sharding = twinmem.Sharding(keep_gathered=options.keep_gathered, same_path=options.same_path)
    unsharded = in_own_process(functools.partial(run, None), 120)
    sharded = in_own_process(functools.partial(run, sharding), 120)
    overhead = {
        tokens: seconds / unsharded["step_seconds"][tokens] - 1
        for tokens, seconds in sharded.get("step_seconds", {}).items()
        if "step_seconds" in unsharded
    }
    result = {"unsharded": unsharded, "sharded": sharded, "overhead": overhead}
    report("sharding", vars(options) | result)


if __name__ == "__main__":
    main()

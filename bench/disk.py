"""Trains with a disk below the RAM, beside the disk's bare rate and the bound that it sets.

The bound of a step is the longer of its compute and the least disk traffic at the bare rate. That
traffic is twinmem's lower bound for one memory as large as the device and the host together.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import mmap
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import contenders
import shapes
import twinmem
from harness import Result, in_own_process, report, steady_seconds_of_calls

MIB, GIB = 2**20, 2**30
BLOCK_BYTES = 4 * MIB
THREADS = 16
LOSS_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Job:
    shape: str
    tokens: int
    device_bytes: int
    host_bytes: int
    warmup_steps: int
    device: str = "cuda"
    probe_bytes: int = 2 * GIB


LORA = Job("24B", 16384, 24 * GIB, 8 * GIB, warmup_steps=1)
FULL = Job("8B", 32768, 24 * GIB, 24 * GIB, warmup_steps=3)
#: For trying the script where there is no GPU.
TINY = Job("small", 16, 24 * MIB, 8 * MIB, 3, "emulated", 16 * MIB)


class LossInChunks(nn.Module):
    """A language model that never makes its whole logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.head = model.model, model.lm_head

    def _loss(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(hidden).float(), labels, reduction="sum")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden, labels = self.model(ids).last_hidden_state.flatten(0, 1), ids.roll(-1, 1).flatten()
        chunks = zip(hidden.split(LOSS_ROWS), labels.split(LOSS_ROWS), strict=True)
        losses = [checkpoint(self._loss, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() / labels.numel()


def _random_block() -> mmap.mmap:
    """Small bf16 weights, in memory that is aligned for O_DIRECT."""
    block = mmap.mmap(-1, BLOCK_BYTES)
    torch.frombuffer(block, dtype=torch.bfloat16).normal_(std=0.02)
    return block


def _direct_rate(path: Path, offsets: range, write: bool) -> float:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
    values, call = _random_block(), os.pwritev if write else os.preadv

    def work(first: int) -> int:
        block = values if write else mmap.mmap(-1, BLOCK_BYTES)
        return sum(call(descriptor, [block], offset) for offset in offsets[first::THREADS])

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        moved = sum(pool.map(work, range(THREADS)))
    seconds = time.perf_counter() - start
    os.close(descriptor)
    if moved != len(offsets) * BLOCK_BYTES:
        raise OSError(f"{path} took or gave only {moved} bytes")
    return moved / seconds


def bare_rates(folder: Path, size: int) -> tuple[float, float]:
    """Reading and writing, without twinmem. Like a spill file, the file is written over."""
    path, offsets = folder / "probe", range(0, size, BLOCK_BYTES)
    _, write, read = (_direct_rate(path, offsets, write) for write in (True, True, False))
    path.unlink()
    return read, write


def write_weights(model: nn.Module, path: Path) -> None:
    """A safetensors file with random values for all of the model's weights."""
    entries, end = {}, 0
    for name, weight in model.named_parameters():
        span = [end, end := end + weight.nbytes]
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": span}
    header = json.dumps(entries).encode()
    # As in real files, the tensors start at no multiple of a sector.
    header = header.ljust(-(-len(header) // 8) * 8)
    size = 8 + len(header) + end
    _direct_rate(path, range(0, size, BLOCK_BYTES), write=True)
    with path.open("r+b") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(size)
        os.fsync(file.fileno())


def _with_adapters(job: Job, folder: Path) -> tuple[nn.Module, torch.optim.Optimizer, Result]:
    model = LossInChunks(shapes.llama(job.shape, "meta"))
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    peft.inject_adapter_in_model(config, model.model)
    model.head.requires_grad_(False)
    model.bfloat16()
    write_weights(model, folder / "model.safetensors")
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=contenders.LR)
    return model, optimizer, {"weights": folder / "model.safetensors"}


def _with_8bit_state(job: Job, _folder: Path) -> tuple[nn.Module, torch.optim.Optimizer, Result]:
    model = LossInChunks(shapes.llama(job.shape, "cuda" if job.device == "cuda" else "cpu"))
    optimizer = twinmem.optim.AdamW8bit(
        model.parameters(), lr=contenders.LR, max_grad_norm=contenders.MAX_GRAD_NORM
    )
    return model, optimizer, {}


def beyond_ram(build: Callable[[Job, Path], Any], job: Job, folder: Path, steps: int) -> Result:
    began = time.perf_counter()
    read_rate, write_rate = bare_rates(folder, job.probe_bytes)
    model, optimizer, options = build(job, folder)
    limit = "memory_limit" if job.device == "cuda" else "model_data_limit"
    options |= {limit: job.device_bytes, "host_limit": job.host_bytes, "disk": folder}
    runtime = twinmem.manage(model, optimizer, job.device, **options)
    (ids,) = shapes.batches(1, job.tokens, runtime.device)
    setup_seconds = time.perf_counter() - began
    seconds, losses = [], []
    for _ in range(job.warmup_steps + steps):
        start = time.perf_counter()
        loss = model(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    trace, history = runtime.trace, runtime.history
    assert trace is not None
    least_bytes = twinmem.lower_bound_bytes(trace, **{limit: job.device_bytes + job.host_bytes})
    # Frozen weights are only read. All else is written once for each time that it is read.
    rate = read_rate if "weights" in options else statistics.harmonic_mean((read_rate, write_rate))
    compute_seconds = sum(trace.period_seconds)
    step_seconds = statistics.fmean(seconds[job.warmup_steps :])
    by_step = ("disk_read_bytes", "disk_written_bytes", "disk_busy_seconds", "disk_wait_seconds")
    return {
        "options": dataclasses.asdict(job),
        "share_of_bound": max(compute_seconds, least_bytes / rate) / step_seconds,
        "step_seconds": step_seconds,
        "compute_seconds": compute_seconds,
        "least_disk_bytes": least_bytes,
        "bare_read_bytes_per_second": read_rate,
        "bare_write_bytes_per_second": write_rate,
        "setup_seconds": setup_seconds,
        "each_seconds": [round(each, 3) for each in seconds],
        "losses": losses,
        **{name: [getattr(each, name) for each in history] for name in by_step},
        "steady": "".join(str(int(each.steady)) for each in history),
        "trained_bytes": sum(each.nbytes for each in model.parameters() if each.requires_grad),
        "peak_disk_bytes": runtime.totals.peak_disk_bytes,
        "pinned_bytes": runtime.totals.peak_host_bytes,
        "peak_process_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def enough_ram(folder: Path | None) -> Result:
    """3B in 24 GiB at 8K tokens. The CPU gets no share, whose tuning would hide a difference."""
    model = shapes.llama("3B")
    optimizer = twinmem.optim.AdamW(
        model.parameters(), lr=contenders.LR, max_grad_norm=contenders.MAX_GRAD_NORM, cpu_share=0
    )
    runtime = twinmem.manage(model, optimizer, memory_limit="24GiB", disk=folder)
    step = functools.partial(contenders.train_step, model, optimizer, shapes.batches(1, 8192))
    seconds = steady_seconds_of_calls(step, 10)
    return {
        "step_seconds": statistics.fmean(seconds[6:]),
        "each_seconds": [round(each, 4) for each in seconds],
        "disk_bytes": runtime.totals.disk_read_bytes + runtime.totals.disk_written_bytes,
        "pinned_bytes": runtime.totals.peak_host_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=("lora", "8bit", "enough-ram"))
    parser.add_argument("--folder", type=Path, required=True, help="on the disk; lora takes 50 GB")
    parser.add_argument("--timed-steps", type=int, default=1, help="of lora and 8bit")
    parser.add_argument("--more-warmup-steps", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="lora and 8bit, emulated and small")
    options = parser.parse_args()
    shapes.SHAPES["small"] = shapes.Shape(256, 1024, 32, 4, 2, 512)
    for row in options.rows:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            if row == "enough-ram":
                for folder in (None, Path(name)):
                    result = in_own_process(functools.partial(enough_ram, folder))
                    report("disk", {"row": row, "disk": folder is not None} | result)
                continue
            build, job = (_with_adapters, LORA) if row == "lora" else (_with_8bit_state, FULL)
            job = TINY if options.tiny else job
            job = dataclasses.replace(
                job, warmup_steps=job.warmup_steps + options.more_warmup_steps
            )
            measure = functools.partial(beyond_ram, build, job, Path(name), options.timed_steps)
            report("disk", {"row": row} | (measure() if options.tiny else in_own_process(measure)))


if __name__ == "__main__":
    main()

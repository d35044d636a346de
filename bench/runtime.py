"""The runtime's own costs on a GPU: moves, frozen weights, and a model that fits."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import shapes
import twinmem
from harness import Result, in_own_process, report, seconds_per_call


def moves(count: int = 32, tensor_bytes: int = 64 << 20) -> Result:
    """Managed moves against `copy_` to and from pinned memory, which is a bare cudaMemcpyAsync."""
    manager = twinmem.StatefulTensorManager("cuda", policy="auto")
    pinned = [torch.empty(tensor_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(count)]
    plain = [buffer.cuda() for buffer in pinned]
    managed = [twinmem.StatefulTensor(buffer.cuda()) for buffer in pinned]
    for tensor in managed:
        manager.register(tensor)

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)

    def move(place: str) -> None:
        for tensor in managed:
            if place == "host":
                # A clean tensor would be dropped without a copy.
                tensor.trans_state(twinmem.TensorState.COMPUTE)
                tensor.trans_state(twinmem.TensorState.HOLD)
            tensor.move_to(place)

    calls = {
        "bare_d2h": functools.partial(copy, pinned, plain),
        "bare_h2d": functools.partial(copy, plain, pinned),
        "managed_d2h": functools.partial(move, "host"),
        "managed_h2d": functools.partial(move, "device"),
    }
    rounds = [{name: seconds_per_call(call, 1) for name, call in calls.items()} for _ in range(6)]
    total_bytes = count * tensor_bytes
    assert manager.totals.h2d_bytes == manager.totals.d2h_bytes == len(rounds) * total_bytes
    rates = {name: total_bytes / statistics.median(r[name] for r in rounds[1:]) for name in calls}
    waits = [
        {name: _wait_behind(call, "h2d" in name) for name, call in calls.items()} for _ in range(5)
    ]
    return (
        {f"{name}_gb_per_second": rate / 1e9 for name, rate in rates.items()}
        | {f"{way}_ratio": rates[f"managed_{way}"] / rates[f"bare_{way}"] for way in ("h2d", "d2h")}
        | {f"seconds_behind_{name}": statistics.median(w[name] for w in waits) for name in calls}
    )


def _wait_behind(copies: Callable[[], None], up: bool) -> float:
    """How long a small copy on a stream of its own takes, once `copies` are queued the same way."""
    on_host = torch.empty(32768, dtype=torch.uint8, pin_memory=True)
    with torch.cuda.Stream() as stream:
        on_device = on_host.cuda()
    target, source = (on_device, on_host) if up else (on_host, on_device)
    torch.cuda.synchronize()
    copies()
    start = time.perf_counter()
    with stream:
        target.copy_(source)
    return time.perf_counter() - start


def _stepper(model: nn.Module, tokens: int) -> tuple[torch.optim.Optimizer, Callable[[], None]]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    (batch,) = shapes.batches(1, tokens)

    def step() -> None:
        model(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


def _plain_then_managed(model: nn.Module, tokens: int, steps: int, limit: str | None) -> Result:
    optimizer, step = _stepper(model, tokens)
    seconds_per_call(step, 2)
    plain_seconds = seconds_per_call(step, steps)
    runtime = twinmem.manage(model, optimizer, model_data_limit=limit)
    seconds_per_call(step, 4)
    managed_seconds = seconds_per_call(step, steps)
    last = runtime.last_iteration
    assert last is not None
    return {
        "plain_seconds": plain_seconds,
        "managed_seconds": managed_seconds,
        "speed_ratio": plain_seconds / managed_seconds,
        "h2d_bytes": last.h2d_bytes,
        "d2h_bytes": last.d2h_bytes,
        "stall_seconds": last.stall_seconds,
        "peak_model_bytes": last.peak_model_bytes,
    }


def lora() -> Result:
    """7B with frozen weights and LoRA, 16K tokens, model data limited to 4 GiB."""
    adapters = LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    return _plain_then_managed(get_peft_model(shapes.llama("7B"), adapters), 16384, 4, "4GiB")


def all_fits() -> Result:
    """3B with stock AdamW, 8K tokens, no limit."""
    return _plain_then_managed(shapes.llama("3B"), 8192, 8, None)


def main() -> None:
    measures: dict[str, Callable[[], Result]] = {"moves": moves, "lora": lora, "all-fits": all_fits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    for name in parser.parse_args().only:
        report(name, in_own_process(measures[name]))


if __name__ == "__main__":
    main()

"""Trains LoRA adapters on a quantised model, first all resident and then under a limit.

Both runs start from the same weights and use the same optimizer, so their losses should agree. They
share one process, since torchao and bitsandbytes start CUDA as they are imported.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import time
import traceback
from collections.abc import Callable
from typing import Any

import peft
import torch
from torch import nn

import shapes
import twinmem
from harness import Result, report

RANK = 16


@dataclasses.dataclass(frozen=True)
class Job:
    description: str
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    limits: dict[str, Any]
    timed_steps: int


def flux_lora(device: torch.device, tiny: bool) -> Job:
    """torchao's int8 weights in every block, and adapters on the attention."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    import diffusion_shapes

    shape, pixels, text_tokens = ("tiny", 64, 8) if tiny else ("12B", 1024, 512)
    model = diffusion_shapes.flux(shape, device).requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
    quantize_(
        model,
        Int8WeightOnlyConfig(version=2),
        lambda module, name: type(module) is nn.Linear and "blocks" in name and "lora_" not in name,
    )
    model.enable_gradient_checkpointing()
    inputs = diffusion_shapes.flux_inputs(shape, 4, pixels, text_tokens, device)
    target = torch.randn_like(inputs["hidden_states"], dtype=torch.float32)
    return Job(
        f"LoRA on a FLUX-shaped {shape} with int8 weights, 4 images of {pixels} x {pixels}",
        model.train(),
        lambda: nn.functional.mse_loss(model(**inputs).sample.float(), target),
        {"model_data_limit": "400KiB"} if tiny else {"memory_limit": "12GiB"},
        timed_steps=3,
    )


def qlora(device: torch.device, tiny: bool) -> Job:
    """bitsandbytes' NF4 weights with nested scales, and adapters on every linear layer."""
    from bitsandbytes.nn import Linear4bit

    shape, tokens = ("tiny", 16) if tiny else ("8B", 8192)
    base: Any = shapes.llama(shape, device)
    blocks = base.model.layers
    for name, linear in [pair for pair in blocks.named_modules() if type(pair[1]) is nn.Linear]:
        sizes = linear.in_features, linear.out_features
        layer = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
        layer.weight = type(layer.weight)(linear.weight.data, quant_type="nf4", module=layer)
        del linear.weight
        blocks.set_submodule(name, layer.to(device))
    base.is_loaded_in_4bit = True
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    for weight in adapters_of(model):
        weight.data = weight.data.bfloat16()
    (ids,) = shapes.batches(1, tokens, device)
    return Job(
        f"QLoRA on {shape}, {tokens} tokens",
        model.train(),
        lambda: model(ids, labels=ids).loss,
        {"model_data_limit": "4040KiB" if tiny else "2GiB"},
        timed_steps=5,
    )


JOBS = {"flux": flux_lora, "qlora": qlora}


def adapters_of(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def time_steps(
    job: Job, optimizer: torch.optim.Optimizer, device: twinmem.Device, warmup_steps: int
) -> Result:
    losses = []

    def seconds_per_step(count: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            loss = job.loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        device.synchronize()
        return (time.perf_counter() - start) / count

    on_gpu = device.torch_device.type == "cuda"
    first_seconds = [round(seconds_per_step(1), 4) for _ in range(warmup_steps)]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return {
        "step_seconds": seconds_per_step(job.timed_steps),
        "timed_steps": job.timed_steps,
        "first_seconds": first_seconds,
        "losses": [loss.item() for loss in losses[:3]],
        "peak_device_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
    }


def moves(runtime: twinmem.Runtime, count: int) -> Result:
    """The means over the last `count` steps, and the peaks."""
    steps, trace = runtime.history[-count:], runtime.trace
    assert trace is not None
    tensors = trace.tensors
    written = [tensors[each] for each in {use.id for use in trace.uses if use.access != "read"}]
    return {
        name: {
            kind: sum(getattr(step, name)[kind] for step in steps) // count
            for kind in getattr(steps[0], name)
        }
        for name in ("h2d_bytes_by_kind", "d2h_bytes_by_kind")
    } | {
        # Only these can be copied back. They should be the adapters and nothing else.
        "written_weight_bytes": sum(each.bytes for each in written if each.kind == "weight"),
        "steady": all(step.steady for step in steps),
        "stall_seconds": sum(step.stall_seconds for step in steps) / count,
        "peak_model_bytes": max(step.peak_model_bytes for step in steps),
        "peak_host_bytes": runtime.totals.peak_host_bytes,
    }


def compare(name: str, device: twinmem.Device, tiny: bool, warmup_steps: int) -> None:
    job = JOBS[name](device.torch_device, tiny)
    adapters = adapters_of(job.model)
    start = [weight.detach().to("cpu", copy=True) for weight in adapters]
    on_gpu = device.torch_device.type == "cuda"
    common = {
        "workload": job.description,
        "adapter_bytes": sum(weight.nbytes for weight in adapters),
        "gpu": torch.cuda.get_device_name() if on_gpu else device.name,
    }
    free_cache()
    resident = time_steps(job, torch.optim.AdamW(adapters, lr=1e-4, fused=True), device, 1)
    report("quantized", common | {"system": "resident"} | resident)

    with torch.no_grad():
        for weight, values in zip(adapters, start, strict=True):
            weight.copy_(values)
    free_cache()
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    with twinmem.manage(job.model, optimizer, device, **job.limits) as runtime:
        # A model that was loaded from files starts on the host.
        runtime.suspend()
        result = time_steps(job, optimizer, device, warmup_steps) | moves(runtime, job.timed_steps)
        result["of_resident"] = resident["step_seconds"] / result["step_seconds"]
        report("quantized", common | {"system": "twinmem"} | job.limits | result)


def free_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use shapes that only try the script")
    parser.add_argument("--warmup-steps", type=int, default=4, help="twinmem's, before the timing")
    options = parser.parse_args()
    # twinmem turns this on by itself, so the resident run gets it too.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # cuDNN's attention gives FLUX gradients that are not finite, also without twinmem.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device, failures = twinmem.Device(options.device), 0
    for name in options.jobs:
        try:
            compare(name, device, options.tiny, options.warmup_steps)
        except Exception as error:
            traceback.print_exc()
            report("quantized", {"workload": name, "error": f"{type(error).__name__}: {error}"})
            failures += 1
        free_cache()
    return failures


if __name__ == "__main__":
    raise SystemExit(main())

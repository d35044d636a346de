"""Trains LoRA adapters on a quantised model, first all resident and then under a limit.

Both runs start from the same weights and use the same optimizer, so their losses should agree. They
share one process, since torchao and bitsandbytes start CUDA as they are imported.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import harness
import peers
import shapes
import twinmem
from harness import Result, report, steady_seconds_of_calls

RANK = 16
WARMUP_STEPS, TIMED_STEPS = 4, 5
FLUX_LIMIT_BYTES = 12 * 2**30


@dataclasses.dataclass(frozen=True)
class Job:
    description: str
    model: nn.Module
    #: Takes the step's number, and draws its batch from that.
    loss: Callable[[int], torch.Tensor]
    limits: dict[str, Any]


def flux_lora(device: torch.device, tiny: bool) -> Job:
    """torchao's int8 weights in every block, and adapters on the attention."""
    import peft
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

    def loss(step: int) -> torch.Tensor:
        sample = model(**diffusion_shapes.redraw(inputs, step)).sample
        return nn.functional.mse_loss(sample.float(), target)

    return Job(
        f"LoRA on a FLUX-shaped {shape} with int8 weights, 4 images of {pixels} x {pixels}",
        model.train(),
        loss,
        {"model_data_limit": "400KiB"} if tiny else {"memory_limit": FLUX_LIMIT_BYTES},
    )


def qlora(device: torch.device, tiny: bool) -> Job:
    """bitsandbytes' NF4 weights with nested scales, and adapters on every linear layer."""
    import peft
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

    def loss(step: int) -> Any:
        ids.random_(base.config.vocab_size, generator=torch.Generator(device).manual_seed(step))
        return model(ids, labels=ids).loss

    return Job(
        f"QLoRA on {shape}, {tokens} tokens",
        model.train(),
        loss,
        {"model_data_limit": "4040KiB" if tiny else "2GiB"},
    )


JOBS = {"flux": flux_lora, "qlora": qlora}


def adapters_of(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def adamw(job: Job) -> torch.optim.Optimizer:
    return torch.optim.AdamW(adapters_of(job.model), lr=1e-4, fused=True)


def time_steps(
    job: Job, optimizer: torch.optim.Optimizer, device: twinmem.Device, warmup_steps: int
) -> Result:
    losses, numbers = [], itertools.count()

    def step() -> None:
        loss = job.loss(next(numbers))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    on_gpu = device.torch_device.type == "cuda"
    first_seconds = steady_seconds_of_calls(step, warmup_steps, on_gpu)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return harness.summary(steady_seconds_of_calls(step, TIMED_STEPS, on_gpu), on_gpu) | {
        "first_seconds": [round(each, 4) for each in first_seconds],
        "losses": [loss.item() for loss in losses[:3]],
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
        "pinned_bytes": runtime.totals.peak_host_bytes,
    }


def time_managed(job: Job, device: twinmem.Device, warmup_steps: int) -> Result:
    optimizer = adamw(job)
    with twinmem.manage(job.model, optimizer, device, **job.limits) as runtime:
        # A model that was loaded from files starts on the host.
        runtime.suspend()
        return time_steps(job, optimizer, device, warmup_steps) | moves(runtime, TIMED_STEPS)


def set_up_pytorch() -> None:
    harness.use_expandable_segments()
    # cuDNN's attention gives FLUX gradients that are not finite, also without twinmem.
    torch.backends.cuda.enable_cudnn_sdp(False)


def measure_flux(system: str, tiny: bool) -> Result:
    """For a process of its own: "twinmem", "resident" or one of `peers.GROUP_OFFLOADING`."""
    set_up_pytorch()
    device = twinmem.Device("cuda")
    job = flux_lora(device.torch_device, tiny)
    free_cache()
    if system == "twinmem":
        return time_managed(job, device, WARMUP_STEPS)
    if system != "resident":
        peers.offload_frozen_blocks(job.model, device.torch_device, system)
        harness.cap(FLUX_LIMIT_BYTES)
    return time_steps(job, adamw(job), device, 2)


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
    resident = time_steps(job, adamw(job), device, 1)
    report("quantized", common | {"system": "resident"} | resident)

    with torch.no_grad():
        for weight, values in zip(adapters, start, strict=True):
            weight.copy_(values)
    free_cache()
    result = time_managed(job, device, warmup_steps)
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
    parser.add_argument("--warmup-steps", type=int, default=WARMUP_STEPS, help="twinmem's")
    options = parser.parse_args()
    set_up_pytorch()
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

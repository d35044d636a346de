"""`manage`, which puts a model under a runtime."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.filling import Filler, Initialiser
from twinmem._errors import InvalidArgumentError
from twinmem._optim.late_weights import keeping_masters
from twinmem._optim.managed import check_optimizer
from twinmem._placement import PolicyLike
from twinmem._runtime.runtime import Runtime
from twinmem._sharding.options import Sharding
from twinmem._sharding.runtime import manage_sharded
from twinmem._traces import PathLike, Size

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def manage(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    device: str | torch.device | _core.Device = "auto",
    memory_limit: Size | None = None,
    model_data_limit: Size | None = None,
    host_limit: Size | None = None,
    policy: PolicyLike = "auto",
    process_group: ProcessGroup | None = None,
    *,
    sharding: Sharding | None = None,
    weights: PathLike | None = None,
    init: Initialiser | bool = False,
    activations: Literal["auto", "resident"] = "auto",
) -> Runtime:
    """Lets `model` train although its model data does not fit on the device.

    The model changes in place: it keeps its class, its Parameter objects and its ties, and from now
    on appears to be on `rt.device`. A limit is a text such as "22GiB", a number of bytes, or a
    fraction in (0, 1]. If the call fails, the model is as it was.

    Args:
        model: On the CPU or already on the device.
        optimizer: Any optimizer. One made later goes to `Runtime.manage_optimizer`.
        device: "cuda", "cuda:1", "emulated", or "auto" for CUDA if there is a GPU.
        memory_limit: The cap on PyTorch's allocator, activations included.
        model_data_limit: The cap on weights, gradients, optimizer state and buffers on the device.
        host_limit: The cap on pinned host memory.
        policy: A policy's name, the path of a plug-in or of a Python file, or a policy object.
        process_group: The ranks to shard over.
        sharding: A `Sharding`, with options for that.
        weights: A checkpoint, a safetensors file or a folder of them to stream the values from.
        init: Gives values to tensors on the meta device that `weights` lacks: a function that takes
            one module at a time, or True for the modules' own `reset_parameters`.
        activations: With "auto", tensors that are saved for backward leave the device when memory
            is short, and spare memory keeps results that checkpointing would compute again.
            "resident" leaves all of that to PyTorch.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None:
        check_optimizer(optimizer)
    parameters, buffers = list(model.named_parameters()), list(model.named_buffers())
    for name, tensor in parameters + buffers:
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(f"{name} has no shape yet. Run the lazy module once first")
    if process_group is not None:
        if weights is not None or init:
            raise InvalidArgumentError(
                "weights= and init= do not work with process_group. Build the model on the CPU"
            )
        return manage_sharded(
            model,
            optimizer,
            process_group,
            sharding=sharding,
            device=device,
            memory_limit=memory_limit,
            model_data_limit=model_data_limit,
            host_limit=host_limit,
            policy=policy,
            activations=activations,
        )
    if sharding is not None:
        raise InvalidArgumentError("sharding= needs a process_group")
    filler = Filler(model, weights, init)
    core = _core.Runtime(
        parameters, buffers, device, memory_limit, model_data_limit, host_limit, policy, activations
    )
    runtime = Runtime(core, model)
    try:
        if optimizer is not None:
            runtime.manage_optimizer(optimizer)
        with keeping_masters():
            filler.fill()
    except BaseException:
        runtime.close()
        raise
    core.mark_filled()
    return runtime

"""`manage`, which puts a model under a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _bitsandbytes, _core
from twinmem._checkpoint.filling import Filler, Initialiser
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import check_movable, check_plain
from twinmem._members import members_of
from twinmem._optim.late_weights import keeping_masters
from twinmem._optim.managed import check_optimizer
from twinmem._placement import PolicyLike
from twinmem._runtime.runtime import Runtime
from twinmem._sharding.node import NodeShare, device_of_mesh, widest_mesh
from twinmem._sharding.options import Sharding
from twinmem._sharding.runtime import manage_sharded
from twinmem._sharding.torch_shards import padded_shards
from twinmem._traces import PathLike, Size

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Pipeline(Protocol):
    @property
    def components(self) -> Mapping[str, Any]: ...


def manage(
    model: nn.Module | Pipeline,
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
    disk: PathLike | None = None,
    disk_limit: Size | None = None,
) -> Runtime:
    """Lets `model` train although its model data does not fit on the device.

    The model changes in place: it keeps its class, its Parameter objects and its ties, and from now
    on appears to be on `rt.device`. A limit is a text such as "22GiB", a number of bytes, or a
    fraction in (0, 1]. If the call fails, the model is as it was.

    Args:
        model: A module or a diffusers pipeline, on the CPU or already on the device. If
            `fully_shard` or `parallelize_module` has sharded it, the call is collective.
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
        disk: A folder on a fast drive, for what the host cannot hold. The files of `weights` are
            then read as they are needed, and must not change until `close`.
        disk_limit: The cap on what is kept in that folder. A fraction is of its free space.
    """
    members = members_of(model)
    if optimizer is not None:
        check_optimizer(optimizer)
    for named in members.leaves():
        check_movable(named)
    if members.modules and (process_group is not None or weights is not None or init):
        raise InvalidArgumentError(
            "process_group=, weights= and init= take one model, not a pipeline. Manage the one "
            "that trains, and pass the others to rt.manage_module"
        )
    if process_group is not None:
        for name, weight in members.named_parameters():
            check_plain(name, weight, "which twinmem cannot shard. Leave process_group out")
        return manage_sharded(
            members.model,
            optimizer,
            process_group,
            sharding=sharding,
            weights=weights,
            init=init,
            device=device,
            memory_limit=memory_limit,
            model_data_limit=model_data_limit,
            host_limit=host_limit,
            policy=policy,
            activations=activations,
            disk=disk,
            disk_limit=disk_limit,
        )
    if sharding is not None:
        raise InvalidArgumentError("sharding= needs a process_group")
    padded = [pair for name, root in members.roots() for pair in padded_shards(root, name)]
    node = None
    if (mesh := widest_mesh(members.parameters())) is not None:
        device = device_of_mesh(device, mesh)
        node = NodeShare(mesh.get_all_groups(), device, members.parameters())
        host_limit = node.host_limit if host_limit is None else host_limit
    target = device if isinstance(device, _core.Device) else _core.Device(device)
    for _, root in members.roots():
        _bitsandbytes.quantise(root, target.torch_device)
    filler = Filler(members.model, weights, init)
    own, buffers = members.leaves()
    core = _core.Runtime(
        own + padded,
        buffers,
        target,
        memory_limit,
        model_data_limit,
        host_limit,
        policy,
        activations,
        disk,
        disk_limit,
    )
    runtime = Runtime(core, members.model, members.modules)
    try:
        if node is not None:
            node.keep_to_cores(runtime._until_closed)
        if optimizer is not None:
            runtime.manage_optimizer(optimizer)
        with keeping_masters():
            filler.fill(core)
    except BaseException:
        runtime.close()
        raise
    core.mark_filled()
    return runtime

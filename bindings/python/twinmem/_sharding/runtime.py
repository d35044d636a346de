"""Sharded training over `torch.distributed`."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.filling import Filler, Initialiser
from twinmem._checkpoint.parts import Part
from twinmem._checkpoint.signals import in_signal_handler
from twinmem._core import RankStats
from twinmem._errors import InvalidArgumentError, StateError
from twinmem._optim.late_weights import keeping_masters
from twinmem._optim.managed import check_optimizer, unwrapped
from twinmem._runtime.runtime import Runtime
from twinmem._runtime.units import Hook
from twinmem._sharding.node import DeviceLike, device_of_rank, from_all
from twinmem._sharding.options import Sharding
from twinmem._sharding.step import ShardedStep, check_elementwise
from twinmem._tensors import tensors_to_use
from twinmem._torch.internals import has_post_accumulate_hooks
from twinmem._traces import PathLike
from twinmem.optim import AdamW8bit


class ShardedRuntime(Runtime):
    """Holds this rank's share of the model data. Get one from `manage(..., process_group=...)`.

    All ranks must call what is marked as collective, `backward()` and `step()` in the same order.
    `load` is collective too.
    """

    def __init__(self, sharded: _core.ShardedRuntime, model: nn.Module) -> None:
        self._sharded = sharded
        # An optimizer keeps its own alive, so that one which was replaced can go.
        self._installed: list[weakref.ref[ShardedStep]] = []
        self._shapes: dict[torch.Tensor, tuple[int, ...]] = {
            weight: tuple(weight.shape) for weight in model.parameters()
        }
        super().__init__(sharded.local, model)
        self._forward_hook = model.register_forward_hook(Hook(self._end_forward))

    @property
    def _sharded_steps(self) -> list[ShardedStep]:
        return [step for reference in self._installed if (step := reference())]

    def _end_forward(self, *_: object) -> None:
        weights = list(self._model.named_parameters())
        _check_no_gradient_hooks(weights)
        for name, weight in weights:
            trained = isinstance(weight, nn.Parameter) and weight.requires_grad
            if trained and weight not in self._shapes:
                raise StateError(
                    f"{name} joined the model after it was sharded, so the ranks would not agree "
                    "on its gradient. Add adapters before manage(), and load without assign=True"
                )
        self._sharded.end_forward()

    def manage_optimizer(self, optimizer: Optimizer) -> None:
        """Has the optimizer step this rank's shares. It must update each element on its own."""
        check_optimizer(optimizer)
        given, optimizer = optimizer, unwrapped(optimizer)
        if any(step.optimizer is optimizer for step in self._sharded_steps):
            return
        check_elementwise(optimizer)
        step = ShardedStep(self._sharded, optimizer)
        step.check_weights()
        undo = step.cut_state()
        try:
            with self._sharded.local_shares():
                super().manage_optimizer(given)
        except BaseException:
            undo()
            raise
        step.install()
        self._installed.append(weakref.ref(step))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside add their gradients up on each rank. The next one reduces them."""
        with self._sharded.no_sync():
            yield

    @contextlib.contextmanager
    def local_shares(self) -> Iterator[None]:
        """Inside, each weight is a flat share, as `.grad` is, and ops on both are local."""
        with self._sharded.local_shares():
            yield

    @contextlib.contextmanager
    def use(
        self, tensors: torch.Tensor | nn.Module | Iterable[torch.Tensor], write: bool = False
    ) -> Iterator[None]:
        """Keeps tensors whole and on the device. With `write` it is collective."""
        with self._sharded.use(tensors_to_use(tensors), write):
            yield

    def barrier(self) -> None:
        """Collective. While a rank waits here, the others can run the model without it."""
        self._sharded.barrier("waiting in barrier()")

    def share_range(self, weight: torch.Tensor) -> range:
        """The elements of `weight`, in row-major order, that this rank owns."""
        owned = self._sharded.share_range(weight)
        if owned is None:
            raise InvalidArgumentError("the tensor is not a weight of this runtime")
        return range(*owned)

    def whole_gradient(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Collective. A copy on the CPU of the mean gradient of `weight`, in its shape."""
        return None if weight.grad is None else self._sharded.assemble(weight, weight.grad)

    def whole_state_dict(self, rank: int | None = 0) -> dict[str, Any]:
        """Collective. A copy of `model.state_dict()` on the CPU, for `rank` or with None for all.

        The other ranks get an empty dict. Tied weights stay tied.
        """
        if rank is not None and not 0 <= rank < self.ranks:
            raise InvalidArgumentError(f"there is no rank {rank} of {self.ranks}")
        whole: dict[str, Any] = {}
        if rank in (None, self.rank):
            copies: dict[int, torch.Tensor] = {}
            live = self._model.state_dict(keep_vars=True)
            for name, value in live.items():
                if torch.is_tensor(value) and id(value) not in copies:
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                whole[name] = copies.get(id(value), value)
        self._sharded.barrier("copying the whole state dict")
        return whole

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Collective. Each rank writes its shares, into a folder that all of them see."""
        if in_signal_handler() or not self._core.trains_here:
            raise StateError(
                "all ranks must save at the same point of the loop, so a signal handler or another "
                "thread cannot. Let it set a flag, agree on that across the ranks, and save there"
            )
        super().save(folder, extra)

    def _checkpoint_parts(self) -> list[Part]:
        return [
            part
            if self._sharded.share_range(part.owner) is None
            else dataclasses.replace(part, shape=self._shapes[part.owner], sharded=True)
            for part in super()._checkpoint_parts()
        ]

    def rank_stats(self, totals: bool = False) -> RankStats:
        """This rank's figures for the last iteration, or with `totals` for all."""
        return self._sharded.rank_stats(totals)

    def stats_by_rank(self, totals: bool = False) -> list[RankStats]:
        """Collective. Every rank's figures."""
        return self._sharded.stats_by_rank(totals)

    def summed_stats(self, totals: bool = False) -> RankStats:
        """Collective. The sum of every rank's figures."""
        return sum(self.stats_by_rank(totals), RankStats())

    @property
    def rank(self) -> int:
        return self._sharded.rank

    @property
    def ranks(self) -> int:
        return self._sharded.ranks

    @property
    def ranks_on_host(self) -> int:
        """How many ranks share this machine's RAM and cores."""
        return self._sharded.ranks_on_host

    @property
    def chunk_bytes(self) -> int:
        return self._sharded.chunk_bytes

    def close(self, gather: bool = True) -> None:
        """Collective. Gives every rank a plain, whole model and optimizer.

        Without `gather` it involves no other rank, and leaves each tensor as a flat share.
        """
        if self.closed:
            return
        states = []
        if gather:
            self._sharded.barrier("closing the runtime")
            with self._sharded.local_shares():
                states = [(step, step.whole_state()) for step in self._sharded_steps]
        self._sharded.close(gather)
        self._forward_hook.remove()
        for step in reversed(self._sharded_steps):
            step.remove()
        self._installed.clear()
        for step, whole in states:
            step.replace_state(whole)
        super().close()

    def __enter__(self) -> ShardedRuntime:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        # Closing is collective, and the other ranks may not have failed.
        if kind is None:
            self.close()


def _check_no_gradient_hooks(weights: list[tuple[str, nn.Parameter]]) -> None:
    for name, weight in weights:
        if has_post_accumulate_hooks(weight):
            raise StateError(
                f"{name} has a post-accumulate-grad hook, which would never run: a sharded "
                "gradient reaches .grad only once the ranks have reduced it. Remove the hook"
            )


def _filler_on_all(
    group: dist.ProcessGroup, model: nn.Module, weights: PathLike | None, init: Initialiser | bool
) -> Filler:
    """If one rank cannot read the files, all raise."""
    if weights is None and not init:
        return Filler(model, weights, init, sharded=True)
    try:
        filler = Filler(model, weights, init, sharded=True)
    except Exception as error:
        from_all(f"rank {group.rank()} cannot fill the model: {error}", [group])
        raise
    if failures := list(filter(None, from_all("", [group]))):
        raise InvalidArgumentError(failures[0])
    return filler


@contextlib.contextmanager
def _random_state_of_rank_0(group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    own = [generator.get_state() for generator in generators]
    first = from_all(own, [group])[0]
    others = [
        each for each in zip(generators, own, first, strict=True) if not each[1].equal(each[2])
    ]
    for generator, _, state in others:
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state, _ in others:
            generator.set_state(state)


def manage_sharded(
    model: nn.Module,
    optimizer: Optimizer | None,
    process_group: dist.ProcessGroup,
    *,
    sharding: Sharding | None,
    device: DeviceLike,
    weights: PathLike | None,
    init: Initialiser | bool,
    **options: Any,
) -> ShardedRuntime:
    """What `manage` does with a process group."""
    if not isinstance(process_group, dist.ProcessGroup):
        raise InvalidArgumentError(
            "process_group must be a ProcessGroup that this process is in, such as "
            f"torch.distributed.group.WORLD, not {process_group!r}"
        )
    if not isinstance(sharding, Sharding | None):
        raise InvalidArgumentError(f"expected a twinmem.Sharding, not {type(sharding).__name__}")
    if optimizer is not None:
        check_elementwise(unwrapped(optimizer))
    own, buffers = list(model.named_parameters()), list(model.named_buffers())
    _check_no_gradient_hooks(own)
    chosen = dataclasses.asdict(sharding or Sharding())
    chosen["whole_blocks"] |= optimizer is not None and isinstance(unwrapped(optimizer), AdamW8bit)
    target = device_of_rank(device, process_group)
    filler = _filler_on_all(process_group, model, weights, init)
    unfilled = [(tensor, tensor.data) for _, tensor in own + buffers if tensor.is_meta]
    has_values = not all(weight.is_meta for _, weight in own)
    sharded = _core.ShardedRuntime(own, buffers, process_group, target, **options, **chosen)
    sharded.local.mark_filled()
    runtime = ShardedRuntime(sharded, model)
    failure: BaseException | None = None
    try:
        with keeping_masters():
            if init or weights is not None:
                with _random_state_of_rank_0(process_group, runtime.device):
                    filler.initialise()
            with sharded.local_shares():
                filler.read(
                    sharded.local, lambda weight: (sharded.share_range(weight) or (0, 0))[0]
                )
        if optimizer is not None:
            runtime.manage_optimizer(optimizer)
    except Exception as error:
        failure = error
    try:
        sharded.barrier("taking the optimizer" if failure is None else f"failing ({failure})")
    except StateError as error:
        failure = failure or error
    if failure is not None:
        runtime.close(gather=has_values)
        for tensor, former in unfilled:
            _core.assign_data(tensor, former)
        raise failure
    return runtime

"""The runtime that `manage` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _bitsandbytes, _core
from twinmem._checkpoint.filling import Filler, Initialiser
from twinmem._checkpoint.methods import CheckpointMethods
from twinmem._errors import InvalidArgumentError
from twinmem._leaves import (
    Named,
    check_movable,
    follow_leaves,
    is_wrapper,
    module_leaves,
    named_leaves,
)
from twinmem._members import Members, each_once
from twinmem._optim.managed import ManagedOptimizers, check_optimizer, unwrapped
from twinmem._runtime.escapes import Escapes
from twinmem._runtime.guards import Guards
from twinmem._runtime.registry import open_runtimes
from twinmem._runtime.tracing import TraceMethods
from twinmem._runtime.units import Hook, hook_units, structure_of
from twinmem._sharding.torch_shards import TorchShards, padded_shards
from twinmem._tensors import tensors_to_use
from twinmem._torch import fsdp
from twinmem._torch.patches import Undoable
from twinmem._traces import PathLike


class Runtime(TraceMethods, CheckpointMethods):
    """Places a model's weights, gradients and optimizer state. Get one from `manage`."""

    def __init__(
        self, core: _core.Runtime, model: nn.Module, modules: Mapping[str, nn.Module] | None = None
    ) -> None:
        self._core = core
        self._model = model
        self._members = members = Members(model, modules or {})
        follow_leaves([*members.parameters(), *members.buffers()])
        self._units = hook_units(core, members.roots(), self)
        self._shards: list[TorchShards] = []
        self._follow_shards()
        #: What `close` must undo besides.
        self._until_closed = contextlib.ExitStack()
        self._structure = self._present_structure()
        self._optimizers = ManagedOptimizers(core, self.end_iteration)
        self._compiling = False
        self._guards = Guards(core, members, self._prepare_for_compiler)
        self._escapes = Escapes(core, members, self._optimizers, self._guards.seen_optimizers)
        self._hooks: list[Undoable] = []
        for _, root in members.roots():
            self._hook_root(root)
        for module in members.modules.values():
            core.watch_changes([leaf for named in module_leaves(module) for _, leaf in named])
        open_runtimes.add(self)

    def _hook_root(self, root: nn.Module) -> None:
        if not isinstance(root, torch.jit.ScriptModule):
            hook = Hook(lambda _inputs: self._before_forward())
            self._hooks.append(root.register_forward_pre_hook(hook, prepend=True))

    def _before_forward(self) -> None:
        if self._sharded_roots != self._count_sharded_roots():
            self._follow_structure()
        self._escapes.before_forward()

    def _count_sharded_roots(self) -> int:
        return sum(fsdp.is_fully_sharded(root) for _, root in self._members.roots())

    def _follow_shards(self) -> None:
        while self._shards:
            self._shards.pop().remove()
        self._shards = [TorchShards(self._core, root, name) for name, root in self._members.roots()]
        self._sharded_roots = self._count_sharded_roots()

    def manage_module(
        self,
        module: nn.Module,
        name: str | None = None,
        *,
        weights: PathLike | None = None,
        init: Initialiser | bool = False,
    ) -> None:
        """Puts another module, such as a teacher, under the same limits and in the same plan.

        It changes in place as the model did, and `weights` and `init` are as in `manage`. It is in
        checkpoints if a managed optimizer steps it or anything has written it. The `name`, by
        default that of its class, stands before the names of its tensors there and in reports.
        """
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(f"expected a torch.nn.Module, not {type(module).__name__}")
        members = self._members
        name = members.name_for(module) if name is None else name
        if any(module is root for _, root in members.roots()):
            if weights is not None or init:
                raise InvalidArgumentError(f"{name} is managed already, so it has its values")
            return
        members.check_name(name, for_tensors=False)
        for named in module_leaves(module, name):
            check_movable(named)
        with self._core.guard_joining(False):
            _bitsandbytes.quantise(module, self.device)
            padded = padded_shards(module, name)
            filler = Filler(module, weights, init)
            own, buffers = module_leaves(module, name)
            own += padded
            fresh = [leaf for _, leaf in own + buffers if not self._core.holds(leaf)]
            tensors = [*module.parameters(), *module.buffers()]
            try:
                self._core.take_more(own, buffers)
                follow_leaves(tensors)
                filler.fill(self._core)
            except BaseException:
                self._core.give_up_filling()
                follow_leaves(tensors)
                raise
            self._core.mark_filled()
            self._core.watch_changes(fresh)
            members.modules[name] = module
            self._follow_structure()
            self._hook_root(module)

    def manage_tensors(self, tensors: Iterable[torch.Tensor], name: str = "tensors") -> None:
        """Puts tensors that belong to no module, such as an EMA's, under the same limits.

        They stay the same objects, and from now on appear to be on `device`. They are in
        checkpoints if a managed optimizer steps them or anything has written them. A later call
        with the same name is for tensors that have replaced these.
        """
        if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
            raise InvalidArgumentError(f"expected a list of tensors, not {type(tensors).__name__}")
        self._members.check_name(name, for_tensors=True)
        listed = list(tensors)
        inside: Named = []
        for index, tensor in enumerate(listed):
            _check_loose(f"{name}.{index}", tensor)
            inside += named_leaves(f"{name}.{index}", tensor)
        check_movable(inside)
        with self._core.guard_joining(True):
            fresh = [leaf for _, leaf in inside if not self._core.holds(leaf)]
            try:
                self._core.take_more(each_once(inside), [])
            finally:
                follow_leaves(listed)
            if not self._members.has_tensors(name):
                self._core.watch_changes(fresh)
            self._members.set_tensors(name, listed)

    def manage_optimizer(self, optimizer: Optimizer) -> None:
        """Manages the optimizer's state, and ends an iteration at its `step()`.

        With several optimizers, the iteration ends when all have stepped or one steps again. An
        earlier optimizer that the program no longer refers to is let go, with its state.
        """
        check_optimizer(optimizer)
        if self._optimizers.has(optimizer):
            return
        with self._core.guard_step():
            # A save on another thread takes optimizers off the list for a moment.
            if not self._optimizers.has(optimizer):
                self._escapes.stop_reminding()
                self._follow_structure()
                self._optimizers.add(optimizer)

    def _keep_only(self, *optimizers: Optimizer) -> None:
        """Lets go of the other optimizers, for a caller that has replaced them."""
        for step in list(self._optimizers.steps):
            if not any(step.optimizer is unwrapped(each) for each in optimizers):
                self._optimizers.flush()
                self._core.quiesce("replacing an optimizer")
                self._optimizers.remove(step)

    def end_iteration(self) -> None:
        """Ends the iteration, in a loop without a managed optimizer."""
        self._optimizers.begin_iteration()
        for unit in self._units:
            unit.forget_calls()
        self._escapes.stop_reminding()
        self._core.end_iteration()
        self._guards.check_graphs_are_seen()
        last = self.last_iteration
        if last is not None and not last.steady:
            self._follow_structure()
            self._escapes.look()

    def _follow_structure(self) -> None:
        """Takes in modules and parameters that the model has gained, such as adapters."""
        structure = self._present_structure()
        if structure == self._structure or self.closed:
            return
        padded = [
            pair for name, root in self._members.roots() for pair in padded_shards(root, name)
        ]
        named = self._members.leaves()[0]
        if padded:
            self._core.take_more(named + padded, [])
        self._core.take_weights([leaf for _, leaf in named], [name for name, _ in named])
        self._hook_anew()
        self._follow_shards()
        self._structure = structure
        self._guards.follow(self._members)

    def _present_structure(self) -> object:
        return [structure_of(root) for _, root in self._members.roots()]

    def _prepare_for_compiler(self) -> None:
        if not self._compiling:
            self._compiling = True
            self._hook_anew()

    def _hook_anew(self) -> None:
        while self._units:
            self._units.pop().remove()
        self._units = hook_units(self._core, self._members.roots(), self, self._compiling)

    @contextlib.contextmanager
    def use(
        self, tensors: torch.Tensor | nn.Module | Iterable[torch.Tensor], write: bool = False
    ) -> Iterator[None]:
        """Keeps tensors on the device, for code that takes raw pointers. Say if it writes them."""
        with self._core.use(tensors_to_use(tensors), write):
            yield

    def suspend(self) -> None:
        """Moves all model data that is not in use to the host. It comes back as it is needed."""
        self._optimizers.flush()
        self._core.suspend()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        """Gives back a plain model and optimizer, all memory, and the allocator's cap.

        Tensors return to the device they came from, or to the CPU if they do not fit there.
        """
        for shards in self._shards:
            shards.settle()
        self._optimizers.flush()
        weights, buffers = ([leaf for _, leaf in named] for named in self._members.leaves())
        held = list(filter(self._core.holds, weights))
        whole = [*self._members.parameters(), *self._members.buffers()]
        # `Module.to` gives a wrapper new leaves, which are views of the managed ones.
        self._core.remember([*held, *filter(is_wrapper, whole)])
        self._core.close()
        managed = next(iter(held), None)
        if managed is not None and managed.is_cpu and self.device.type == "cuda":
            # What joined the model after `manage`, such as a cache in a buffer, follows the rest.
            for tensor in weights + buffers:
                if tensor.device == self.device:
                    tensor.data = tensor.data.to(managed.device)
        follow_leaves(whole)
        open_runtimes.discard(self)
        self._guards.remove()
        self._until_closed.close()
        while self._shards:
            self._shards.pop().remove()
        while self._hooks:
            self._hooks.pop().remove()
        while self._units:
            self._units.pop().remove()
        while self._optimizers.steps:
            self._optimizers.remove(self._optimizers.steps[-1])

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._core.closed

    @property
    def device(self) -> torch.device:
        """Where to put inputs. On the emulated device that is the CPU."""
        return self._core.device.torch_device

    @property
    def managed_device(self) -> _core.Device:
        """The `twinmem.Device`, with its name, capacity and allocated bytes."""
        return self._core.device

    @property
    def cpu_gpu_move_volume(self) -> int:
        """Bytes moved in both directions so far in this iteration."""
        return self._core.cpu_gpu_move_volume

    @property
    def last_iteration(self) -> _core.IterationStats | None:
        return self._core.last_iteration

    @property
    def history(self) -> list[_core.IterationStats]:
        """The last 1,000 iterations, oldest first."""
        return self._core.history

    @property
    def totals(self) -> _core.IterationStats:
        """Sums and peaks over all iterations, the running one included."""
        return self._core.totals

    @property
    def warmup(self) -> bool:
        return self._core.warmup

    @property
    def memory_stats(self) -> _core.MemoryStats:
        """Model and non-model memory in each period of the warm-up iteration."""
        return self._core.memory_stats

    def model_bytes(self, place: str = "device") -> int:
        """Model data that is now on the "device", or only on the "host"."""
        return self._core.model_bytes(place)


def _check_loose(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(f"{name} is of type {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise InvalidArgumentError(f"{name} is on the meta device, so it has no values")
    if not tensor.is_leaf:
        raise InvalidArgumentError(f"{name} is part of a graph. Detach it first")

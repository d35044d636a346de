"""The runtime that `manage` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.methods import CheckpointMethods
from twinmem._optim.managed import ManagedOptimizers, check_optimizer, unwrapped
from twinmem._runtime.escapes import Escapes
from twinmem._runtime.guards import Guards
from twinmem._runtime.registry import open_runtimes
from twinmem._runtime.tracing import TraceMethods
from twinmem._runtime.units import Hook, hook_units, structure_of
from twinmem._tensors import tensors_to_use


class Runtime(TraceMethods, CheckpointMethods):
    """Places a model's weights, gradients and optimizer state. Get one from `manage`."""

    def __init__(self, core: _core.Runtime, model: nn.Module) -> None:
        self._core = core
        self._model = model
        self._units = hook_units(core, model, self)
        self._structure = structure_of(model)
        self._optimizers = ManagedOptimizers(core, self.end_iteration)
        self._compiling = False
        self._guards = Guards(core, model, self._prepare_for_compiler)
        self._escapes = Escapes(core, model, self._optimizers, self._guards.seen_optimizers)
        self._hooks = []
        if not isinstance(model, torch.jit.ScriptModule):
            hook = Hook(lambda _inputs: self._escapes.before_forward())
            self._hooks.append(model.register_forward_pre_hook(hook, prepend=True))
        open_runtimes.add(self)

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

    def _keep_only(self, optimizer: Optimizer) -> None:
        """Lets go of the other optimizers, for a caller that has replaced them."""
        for step in list(self._optimizers.steps):
            if step.optimizer is not unwrapped(optimizer):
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
        structure = structure_of(self._model)
        if structure == self._structure or self.closed:
            return
        named = dict(self._model.named_parameters())
        self._core.take_weights(list(named.values()), list(named))
        self._hook_anew()
        self._structure = structure
        self._guards.follow(self._model)

    def _prepare_for_compiler(self) -> None:
        if not self._compiling:
            self._compiling = True
            self._hook_anew()

    def _hook_anew(self) -> None:
        while self._units:
            self._units.pop().remove()
        self._units = hook_units(self._core, self._model, self, self._compiling)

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
        self._optimizers.flush()
        managed = next(filter(self._core.holds, self._model.parameters()), None)
        self._core.close()
        if managed is not None and managed.is_cpu and self.device.type == "cuda":
            # What joined the model after `manage`, such as a cache in a buffer, follows the rest.
            for tensor in (*self._model.parameters(), *self._model.buffers()):
                if tensor.device == self.device:
                    tensor.data = tensor.data.to(managed.device)
        open_runtimes.discard(self)
        self._guards.remove()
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

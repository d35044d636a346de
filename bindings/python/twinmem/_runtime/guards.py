"""Guards a runtime against what reaches its tensors with no PyTorch op."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import StateError
from twinmem._leaves import is_wrapper
from twinmem._members import Members
from twinmem._runtime import spilled
from twinmem._torch import patches


class Guards:
    """The guards of one runtime, until `remove`. `compiling` is a method of that runtime."""

    def __init__(
        self, core: _core.Runtime, members: Members, compiling: Callable[[], None]
    ) -> None:
        self.core = core
        self.compiling = weakref.WeakMethod(compiling)
        #: Every optimizer that has stepped in this process since, managed or not.
        self.seen_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.graphs_built = self.graphs_run = False
        self.follow(members)
        _patches.join(self)
        if core.has_disk:
            spilled.join(self)

    def follow(self, members: Members) -> None:
        # PyTorch refuses to swap a tensor that has a weak reference. That stops a caller who
        # imported `swap_tensors` before it was wrapped. `Module.to` swaps wrappers, and may.
        weights = members.parameters()
        self._references = [weakref.ref(weight) for weight in weights if not is_wrapper(weight)]

    def check_graphs_are_seen(self) -> None:
        """Call it when an iteration has ended."""
        if self.graphs_built and not self.graphs_run:
            warnings.warn(
                f"PyTorch {torch.__version__} has compiled a graph, but twinmem has seen none run. "
                "If one did run, its results may be wrong: upgrade twinmem, or do not compile",
                stacklevel=1,
            )
        self.graphs_built = False

    def remove(self) -> None:
        self._references.clear()
        _patches.leave(self)
        spilled.leave(self)


def _refuse_swap(tensor: torch.Tensor) -> None:
    """PyTorch refuses too, but only after it has swapped the classes and the attributes."""
    for guards in _patches.users():
        if name := guards.core.taken_as(tensor):
            raise StateError(
                f"swap_tensors cannot replace {name} while twinmem manages it. Assign its "
                ".data, or close the runtime first. Modules swap their weights only after "
                "torch.__future__.set_swap_module_params_on_conversion(True)"
            )


def _settle() -> None:
    """All updates run at once, since savers tell storages apart by address."""
    for guards in _patches.users():
        guards.core.settle()


def _compiling() -> None:
    for guards in _patches.users():
        if (compiling := guards.compiling()) is not None:
            compiling()


def _graph_built() -> None:
    for guards in _patches.users():
        guards.graphs_built = True


def _run_graph(graph: Callable[..., Any], inputs: Sequence[Any], written: Collection[int]) -> Any:
    for guards in _patches.users():
        guards.graphs_run = True
    return _core.run_compiled(graph, inputs, written)


def _note_step(optimizer: Optimizer) -> None:
    for guards in _patches.users():
        guards.seen_optimizers.add(optimizer)


_patches: patches.SharedPatches[Guards] = patches.SharedPatches(
    lambda: [
        patches.before_swap(_refuse_swap),
        *patches.before_raw_reads(_settle),
        *patches.around_constructors(),
        patches.before_compiling(_compiling),
        *patches.around_compiled_graphs(_run_graph, _graph_built),
        patches.around_saved_tensors(_core.with_originals),
        patches.hide_gradient_shares(),
        patches.after_any_step(_note_step),
    ]
)

"""Which optimizers a runtime has, and at whose step an iteration ends."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch.optim import Optimizer

from twinmem import _core
from twinmem._errors import InvalidArgumentError
from twinmem._optim.deferred import DeferredOptimizer, DeferredStep
from twinmem._optim.stock_step import ManagedStep, is_managed_step

_FEW = 4


class Step(Protocol):
    """What ties one optimizer to a runtime, and is kept alive by that optimizer."""

    #: What the user gave in its place, if anything.
    wrapper: Optimizer | None

    @property
    def optimizer(self) -> Optimizer: ...

    def flush(self) -> None: ...

    def remove(self) -> None: ...


class ManagedOptimizers:
    def __init__(self, core: _core.Runtime, end_iteration: Callable[[], None]) -> None:
        self._core = core
        self._end_iteration = end_iteration
        self.steps: list[Step] = []
        #: Those and the ones that were let go, in the order in which they came.
        self.joined: list[weakref.ref[Step]] = []
        self._stepped: weakref.WeakSet[Step] = weakref.WeakSet()
        # If a new optimizer replaces one for the same weights, only the new one ends the iteration.
        self._superseded: weakref.WeakSet[Step] = weakref.WeakSet()
        #: An optimizer has joined since the last look for dropped ones.
        self._unchecked = False
        self._has_begun = False

    def has(self, given: Optimizer) -> bool:
        """Whether `given`, or the optimizer inside it, is managed. A new wrapper is noted."""
        optimizer = unwrapped(given)
        step = next((step for step in self.steps if step.optimizer is optimizer), None)
        if step is not None and given is not optimizer:
            step.wrapper = given
        return step is not None

    def add(self, given: Optimizer) -> None:
        optimizer = unwrapped(given)
        own, inside = set(_weight_ids(optimizer)), list(_nested(given))
        if self._may_replace(own):
            self.let_go_of_dropped(keep_newest=False)
        step: Step = (
            DeferredStep(self._core, optimizer, self._around_step)
            if isinstance(optimizer, DeferredOptimizer)
            else ManagedStep(self._core, optimizer, self._around_step)
        )
        step.wrapper = None if given is optimizer else given
        for earlier in self.steps:
            related = earlier.optimizer in inside or optimizer in _nested(earlier.optimizer)
            if not related and own.intersection(_weight_ids(earlier.optimizer)):
                self._superseded.add(earlier)
        self.steps.append(step)
        self.joined.append(weakref.ref(step))
        self._unchecked = True
        # One of twinmem's own would join at its first step, which is too late for a checkpoint.
        for inner in inside:
            if isinstance(inner, DeferredOptimizer) and not self.has(inner):
                self.add(inner)

    def remove(self, step: Step) -> None:
        self.steps.remove(step)
        self.joined.remove(weakref.ref(step))
        step.remove()

    def let_go_of_dropped(self, keep_newest: bool = True) -> None:
        """Frees the optimizers that only the runtime refers to, as Python would without it."""
        count = len(self.steps) - keep_newest
        if count <= 0:
            return
        self.flush(count)
        references = [weakref.ref(step) for step in self.steps[:count]]
        del self.steps[:count]
        try:
            gc.collect()
        finally:
            self.steps[:0] = filter(None, (reference() for reference in references))

    def flush(self, count: int | None = None) -> None:
        """Launches the updates that the first `count` optimizers, or all, have put off."""
        for step in self.steps[:count]:
            step.flush()

    def _may_replace(self, weight_ids: set[int], earlier: int | None = None) -> bool:
        """Whether a new optimizer is reason to look for dropped ones among the `earlier` first.

        A look collects all garbage, which is too slow for a loop with an optimizer for each weight.
        """
        steps = self.steps[:earlier]
        return len(steps) < _FEW or any(
            not weight_ids.isdisjoint(_weight_ids(step.optimizer)) for step in steps
        )

    def begin_iteration(self) -> None:
        self._stepped.clear()
        self._has_begun = False

    @property
    def partly_stepped(self) -> bool:
        """Whether some optimizers may have taken this iteration's step, and others not."""
        return self._has_begun and len(self.steps) - len(self._superseded) > 1

    @contextlib.contextmanager
    def _around_step(self, step: Step) -> Iterator[None]:
        self._has_begun = True
        yield
        if self._core.closed:
            return
        with self._core.guard_step():
            self._after_step(step)

    def _after_step(self, step: Step) -> None:
        again = step in self._stepped
        # In `optimizer = AdamW(...)` the old one is dropped only after the new one has joined.
        if self._unchecked and (
            again
            or (step is self.steps[-1] and self._may_replace(set(_weight_ids(step.optimizer)), -1))
        ):
            self._unchecked = False
            self.let_go_of_dropped()
        self._stepped.add(step)
        if again or all(each in self._stepped or each in self._superseded for each in self.steps):
            self._end_iteration()

    def weights(self) -> list[torch.Tensor]:
        """The weights that these optimizers can change."""
        groups = (group for step in self.steps for group in step.optimizer.param_groups)
        return [weight for group in groups for weight in group["params"] if weight.requires_grad]

    def companions(self) -> list[Optimizer]:
        """The optimizers with state of their own that wrap a managed one or lie inside one."""
        found = []
        states: list[object] = [step.optimizer.state for step in self.steps]
        for step in self.steps:
            for each in _nested(step.wrapper or step.optimizer):
                state = getattr(each, "state", None)
                if isinstance(state, dict) and not any(state is other for other in states):
                    found.append(each)
                    states.append(state)
        return found


def _weight_ids(optimizer: Optimizer) -> Iterator[int]:
    return (id(weight) for group in optimizer.param_groups for weight in group["params"])


def _nested(optimizer: Optimizer, outer: tuple[Optimizer, ...] = ()) -> Iterator[Optimizer]:
    """An optimizer, and those that it holds in attributes and lists, at any depth."""
    yield optimizer
    for _, held in sorted(vars(optimizer).items()):
        for each in held if isinstance(held, (list, tuple)) else [held]:
            if isinstance(each, Optimizer) and each not in (*outer, optimizer):
                yield from _nested(each, (*outer, optimizer))


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError(
            f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a wrapper that shares its groups, such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    if not isinstance(inner, Optimizer) or inner.param_groups is not optimizer.param_groups:
        return optimizer
    # With a gradient scaler, Accelerate puts back the `step` that it found after every step.
    found = getattr(optimizer, "_optimizer_original_step_method", None)
    if (
        found is not None
        and not isinstance(inner, DeferredOptimizer)
        and not is_managed_step(found)
    ):
        raise InvalidArgumentError(
            "with fp16, the optimizer must be managed before accelerator.prepare() wraps it"
        )
    return unwrapped(inner)

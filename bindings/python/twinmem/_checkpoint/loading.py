"""Tells the core what a load takes out of a checkpoint, and checks it on the way."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from twinmem import _core
from twinmem._checkpoint.parts import Part, match, saved_members, some_of, stateful_modules
from twinmem._checkpoint.plain_data import Node, Shelf, decode
from twinmem._checkpoint.saved_optimizer import RestoredOptimizer
from twinmem._errors import InvalidArgumentError
from twinmem._members import Members
from twinmem._optim.managed import ManagedOptimizers
from twinmem._traces import PathLike


class Load:
    """One call of `Runtime.load`."""

    def __init__(
        self,
        core: _core.Runtime,
        members: Members,
        managed: ManagedOptimizers,
        path: PathLike,
        with_optimizers: bool,
    ) -> None:
        self._core, self._members, self._managed = core, members, managed
        self._model = members.model
        self._path = path
        self._with_optimizers = with_optimizers
        #: What was given to `save`. Its tensors have their values once the load has ended.
        self.extra: Any = None

    def plan(self, restoration: _core.Restoration, parts: list[Part]) -> None:
        """Raises unless the checkpoint fits. It changes nothing."""
        self._managed.flush()
        reader = restoration.reader
        if not reader.is_checkpoint and not parts and self._members.modules:
            raise InvalidArgumentError(
                f"{self._path} is no checkpoint of twinmem's, and does not say which module of "
                "the pipeline it is for. Use that module's load_state_dict"
            )
        found, missing = match(self._model, parts, reader, self._path)
        if missing:
            raise InvalidArgumentError(
                f"{self._path} lacks {some_of(part.names[0] for part in missing)}. Build the model "
                "as it was when it was saved"
            )
        resumes = reader.is_checkpoint and self._with_optimizers and bool(self._managed.steps)
        restoration.add_model([part.piece() for part in found], convert=not resumes)
        if not reader.is_checkpoint:
            return
        members = saved_members(self._members, parts, self._managed.weights())
        restoration.add_members(self._core, members, resumes)
        with _understood(self._path):
            # A checkpoint that C++ wrote lacks what only Python has.
            saved = json.loads(reader.extra) or {}
            self._add_extra(restoration, saved)
            if resumes:
                self._add_optimizers(restoration, saved)
                restoration.add_random_state()
            elif self._with_optimizers and saved.get("optimizers"):
                warnings.warn(
                    "the checkpoint has optimizer state, but no optimizer is managed yet, so only "
                    "the weights were loaded. Pass optimizers=False if that is meant",
                    stacklevel=4,
                )

    def _add_extra(self, restoration: _core.Restoration, saved: Node) -> None:
        shelf = Shelf("extra", self._core.device.torch_device, restoration.reader.types("extra"))
        self.extra = decode(saved.get("user"), shelf.fetch)
        states = dict(decode(saved.get("modules", []), shelf.fetch))
        modules = dict(stateful_modules(self._model))
        if lacking := [name for name in modules if name not in states]:
            raise InvalidArgumentError(f"the checkpoint lacks {some_of(lacking)}")
        for prefix, root in self._members.modules.items():
            modules |= {
                name: each for name, each in stateful_modules(root, prefix) if name in states
            }
        restoration.add(shelf.pieces)

        def finish() -> None:
            for name, module in modules.items():
                module.set_extra_state(states[name])

        restoration.on_finish(finish)

    def _add_optimizers(self, restoration: _core.Restoration, saved: Node) -> None:
        for role, optimizers in (
            ("optimizer", self._optimizers(restoration.optimizer_count("optimizer"))),
            ("companion", self._companions(restoration.optimizer_count("companion"))),
        ):
            for index, optimizer in optimizers.items():
                own = saved[f"{role}s"][index]
                RestoredOptimizer(restoration, self._core, optimizer, role, index, own)

    def _optimizers(self, saved_count: int) -> dict[int, Optimizer]:
        """The managed optimizers, each under its place in the checkpoint."""
        managed = self._managed
        if saved_count < len(managed.steps):
            managed.let_go_of_dropped()
        # It may hold optimizers that the program has dropped by now.
        steps = [step() for step in managed.joined]
        if saved_count != len(steps):
            steps = list(managed.steps)
        if saved_count != len(steps):
            raise InvalidArgumentError(
                f"the checkpoint has {saved_count} optimizers, but the runtime {len(steps)}. "
                "Pass optimizers=False to load the weights alone"
            )
        return {index: step.optimizer for index, step in enumerate(steps) if step is not None}

    def _companions(self, saved_count: int) -> dict[int, Optimizer]:
        present = self._managed.companions()
        if saved_count == len(present):
            return dict(enumerate(present))
        warnings.warn(
            f"the checkpoint has {saved_count} optimizers that wrap or lie inside the managed "
            f"ones, but the runtime {len(present)}, so their state was not loaded",
            stacklevel=6,
        )
        return {}


@contextlib.contextmanager
def _understood(path: object) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the index of {path} is damaged: {error!r}") from error

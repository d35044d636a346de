"""`Runtime.save` and `Runtime.load`. The core runs both; this tells it what Python knows."""

from __future__ import annotations

import json
import time
from typing import Any

from twinmem import _core
from twinmem._checkpoint.filling import checked_path
from twinmem._checkpoint.loading import Load
from twinmem._checkpoint.parts import Part, model_parts, saved_members, stateful_modules
from twinmem._checkpoint.plain_data import Shelf, encode
from twinmem._checkpoint.saved_optimizer import add_optimizer
from twinmem._checkpoint.signals import in_signal_handler
from twinmem._core import Draft
from twinmem._errors import InvalidArgumentError, StateError
from twinmem._members import Members
from twinmem._optim.late_weights import keeping_masters
from twinmem._optim.managed import ManagedOptimizers
from twinmem._torch import dtensors
from twinmem._traces import PathLike

_MOST_WAIT_SECONDS = 60


class _PartlyStepped(StateError):
    pass


class CheckpointMethods:
    """The part of `Runtime` that deals with checkpoints."""

    _core: _core.Runtime
    _members: Members
    _optimizers: ManagedOptimizers

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the weights, the buffers, the managed optimizers and PyTorch's random state.

        Further modules and loose tensors are written if they train.

        A checkpoint that was in `folder` stays whole until the new one is. `extra` is any nest of
        numbers, strings and tensors, such as a scheduler's state dict; `load` returns it.

        On another thread it waits for the running step. In a signal handler that has interrupted a
        step, it raises `StateError` and writes nothing.
        """
        path = checked_path(folder)
        in_handler, deadline = in_signal_handler(), time.monotonic() + _MOST_WAIT_SECONDS
        unplanned = in_handler or not self._core.trains_here

        def fill(draft: Draft) -> None:
            if unplanned and self._optimizers.partly_stepped:
                raise _PartlyStepped(
                    "save is not possible while only some of the optimizers have stepped, and "
                    "nothing was changed. Save from the training loop"
                )
            self._describe(draft, extra)

        while True:
            try:
                return _core.save_checkpoint(self._core, path, fill)
            except _PartlyStepped:
                if in_handler or time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def load(self, path: PathLike, optimizers: bool = True) -> Any:
        """Resumes from a checkpoint, and returns its `extra`. If any check fails, nothing changes.

        With `optimizers=False`, or from safetensors files of another program, it loads the weights
        and buffers alone.
        """
        load = Load(self._core, self._members, self._optimizers, path, optimizers)
        with keeping_masters():
            _core.load_checkpoint(
                self._core,
                checked_path(path),
                lambda restoration: load.plan(restoration, self._checkpoint_parts()),
            )
        return load.extra

    def _checkpoint_parts(self) -> list[Part]:
        if any(map(dtensors.is_dtensor, self._members.parameters())):
            raise InvalidArgumentError(
                "the model has DTensors, so save and load it with torch.distributed.checkpoint"
            )
        return model_parts(self._members.model)

    def _describe(self, draft: Draft, extra: Any) -> None:
        managed, device = self._optimizers, self._core.device.torch_device
        managed.let_go_of_dropped()
        managed.flush()
        parts = self._checkpoint_parts()
        draft.add_model([part.piece() for part in parts])
        draft.add_members(self._core, saved_members(self._members, parts, managed.weights()))
        draft.describe("", json.dumps({"optimizers": [], "companions": []}))
        for index, step in enumerate(managed.steps):
            add_optimizer(draft, step.optimizer, "optimizer", index, device)
        for index, companion in enumerate(managed.companions()):
            add_optimizer(draft, companion, "companion", index, device)
        draft.add_random_state()
        if draft.rank != 0:
            return
        shelf = Shelf("extra", device)
        states = {
            name: module.get_extra_state()
            for prefix, root in self._members.roots()
            for name, module in stateful_modules(root, prefix)
        }
        described = {
            "modules": encode(states, "modules", shelf.store),
            "user": encode(extra, "extra", shelf.store),
        }
        draft.describe("", json.dumps(described))
        for piece in shelf.pieces:
            draft.add(piece)

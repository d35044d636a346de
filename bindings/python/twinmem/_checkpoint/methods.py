"""`Runtime.save` and `Runtime.load`. The core runs both; this tells it what Python knows."""

from __future__ import annotations

import json
from typing import Any

from torch import nn

from twinmem import _core
from twinmem._checkpoint.filling import checked_path
from twinmem._checkpoint.loading import Load
from twinmem._checkpoint.parts import Part, model_parts, stateful_modules
from twinmem._checkpoint.plain_data import Shelf, encode
from twinmem._checkpoint.saved_optimizer import add_optimizer
from twinmem._core import Draft
from twinmem._optim.managed import ManagedOptimizers
from twinmem._traces import PathLike


class CheckpointMethods:
    """The part of `Runtime` that deals with checkpoints."""

    _core: _core.Runtime
    _model: nn.Module
    _optimizers: ManagedOptimizers

    def save(self, folder: PathLike, extra: Any = None) -> None:
        """Writes the weights, the buffers, the managed optimizers and PyTorch's random state.

        A checkpoint that was in `folder` stays whole until the new one is. `extra` is any nest of
        numbers, strings and tensors, such as a scheduler's state dict; `load` returns it.
        """
        path = checked_path(folder)
        _core.save_checkpoint(self._core, path, lambda draft: self._describe(draft, extra))

    def load(self, path: PathLike, optimizers: bool = True) -> Any:
        """Resumes from a checkpoint, and returns its `extra`. If any check fails, nothing changes.

        With `optimizers=False`, or from safetensors files of another program, it loads the weights
        and buffers alone.
        """
        load = Load(self._core, self._model, self._optimizers, path, optimizers)
        _core.load_checkpoint(
            self._core,
            checked_path(path),
            lambda restoration: load.plan(restoration, self._checkpoint_parts()),
        )
        return load.extra

    def _checkpoint_parts(self) -> list[Part]:
        return model_parts(self._model)

    def _describe(self, draft: Draft, extra: Any) -> None:
        managed, device = self._optimizers, self._core.device.torch_device
        managed.let_go_of_dropped()
        managed.flush()
        draft.add_model([part.piece() for part in self._checkpoint_parts()])
        draft.describe("", json.dumps({"optimizers": [], "companions": []}))
        for index, step in enumerate(managed.steps):
            add_optimizer(draft, step.optimizer, "optimizer", index, device)
        for index, companion in enumerate(managed.companions()):
            add_optimizer(draft, companion, "companion", index, device)
        draft.add_random_state()
        if draft.rank != 0:
            return
        shelf = Shelf("extra", device)
        states = {name: module.get_extra_state() for name, module in stateful_modules(self._model)}
        described = {
            "modules": encode(states, "modules", shelf.store),
            "user": encode(extra, "extra", shelf.store),
        }
        draft.describe("", json.dumps(described))
        for piece in shelf.pieces:
            draft.add(piece)

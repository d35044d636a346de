"""Runs the `Trainer` of transformers under a runtime."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from twinmem._errors import InvalidArgumentError
from twinmem._manage import manage
from twinmem._runtime.registry import runtime_of
from twinmem._runtime.runtime import Runtime

T = TypeVar("T")


def managed_trainer(trainer_class: type[T], **options: Any) -> type[T]:
    """A subclass of a `transformers.Trainer` that manages its model and its optimizer.

    `options` go to `manage`, unless the model is managed already. The runtime is `trainer.twinmem`.
    """
    if not isinstance(trainer_class, type) or not hasattr(trainer_class, "create_optimizer"):
        raise InvalidArgumentError(f"expected a Trainer class, not {trainer_class!r}")

    def take(trainer: Any, model: nn.Module) -> Runtime:
        if trainer.args.n_gpu > 1 or trainer.args.world_size > 1:
            raise InvalidArgumentError(
                "a managed Trainer runs on one GPU. Choose it with CUDA_VISIBLE_DEVICES, or shard "
                "your own loop with manage(..., process_group=...)"
            )
        runtime = runtime_of(model.parameters())
        if not isinstance(runtime, Runtime):
            if trainer.twinmem is not None:
                trainer.twinmem.close()
            device = trainer.args.device
            default: dict[str, Any] = {"device": "emulated" if device.type == "cpu" else device}
            runtime = manage(model, **default | options)
        trainer.twinmem = runtime
        return runtime

    base: Any = trainer_class

    class Managed(base):
        twinmem: Runtime | None = None

        def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
            take(self, model)

        def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
            runtime = take(self, self.model)
            optimizer = super().create_optimizer(*args, **kwargs)
            runtime._keep_only(self.optimizer)
            runtime.manage_optimizer(self.optimizer)
            return optimizer

    Managed.__name__ = Managed.__qualname__ = trainer_class.__name__
    return Managed

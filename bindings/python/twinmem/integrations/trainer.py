"""`managed_trainer`, which runs the `Trainer` of transformers under a runtime.

The subclass that it makes has a mixin for each job: the models, the optimizer, and the files. None
of them imports transformers before a Trainer exists.
"""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeVar

from torch.optim import Optimizer

from twinmem._errors import InvalidArgumentError
from twinmem.integrations.trainer_files import TrainerFiles
from twinmem.integrations.trainer_models import TrainerModels
from twinmem.integrations.trainer_optimizer import OPTIMIZERS, TrainerOptimizer

T = TypeVar("T")


def managed_trainer(
    trainer_class: type[T],
    *,
    optimizer: Literal["adamw", "adamw8bit"] | None = None,
    **options: Any,
) -> type[T]:
    """A subclass of a `transformers.Trainer` that manages its models and its optimizer.

    The runtime is `trainer.twinmem`.

    Args:
        optimizer: Replaces the Trainer's AdamW with `twinmem.optim.AdamW` or `AdamW8bit`, which has
            the same groups and settings and also does the clipping. None keeps the Trainer's own.
        options: They go to `manage`, unless the model is managed already.
    """
    _check_class(trainer_class)
    settings = {"_manage_options": getattr(trainer_class, "_manage_options", {}) | options}
    given: object = optimizer
    if isinstance(given, Optimizer):
        settings["_manage_options"]["optimizer"] = given
    elif isinstance(given, str) and given in OPTIMIZERS:
        settings["_optimizer_name"] = given
    elif given is not None:
        raise InvalidArgumentError(f'optimizer is "adamw", "adamw8bit" or None, not {given!r}')

    if issubclass(trainer_class, TrainerModels):
        return type(trainer_class.__name__, (trainer_class,), settings)

    # Scripts read the signature to learn which arguments their version of the class takes.
    @functools.wraps(trainer_class.__init__)
    def initialise(self: TrainerModels, *args: Any, **kwargs: Any) -> None:
        TrainerModels.__init__(self, *args, **kwargs)

    bases = (TrainerModels, TrainerOptimizer, TrainerFiles, trainer_class)
    return type(trainer_class.__name__, bases, settings | {"__init__": initialise})


def _check_class(trainer_class: object) -> None:
    if isinstance(trainer_class, type):
        if hasattr(trainer_class, "create_optimizer"):
            return
        packages = {base.__module__.partition(".")[0] for base in trainer_class.__mro__}
        if packages & {"lightning", "pytorch_lightning"}:
            raise InvalidArgumentError(
                "managed_trainer is for the Trainer of transformers. Lightning's Trainer takes a "
                "strategy that calls twinmem.manage: copy the one in twinmem's docs/lightning.md"
            )
    raise InvalidArgumentError(
        f"expected a Trainer class, which is transformers.Trainer or a subclass, not "
        f"{trainer_class!r}"
    )

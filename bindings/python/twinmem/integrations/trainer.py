"""`managed_trainer`, which runs the `Trainer` of transformers under a runtime.

A managed Trainer has a mixin for each job: the models, the optimizer, and the files. None of them
imports transformers before a Trainer exists.

The mixins must come before all of the user's classes, and the user may still derive from the class
that `managed_trainer` returns. So that class holds only the settings, and its `__new__` puts the
mixins in front of whichever class is called.
"""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeVar, cast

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

    The runtime is `trainer.twinmem`. Subclasses of the result are managed in the same way.

    Args:
        optimizer: Replaces the Trainer's AdamW with `twinmem.optim.AdamW` or `AdamW8bit`, which has
            the same groups and settings and also does the clipping. None keeps the Trainer's own.
        options: They go to `manage`, unless the model is managed already.
    """
    _check_class(trainer_class)
    settings: dict[str, Any] = {
        "_manage_options": getattr(trainer_class, "_manage_options", {}) | options,
        "_optimizer_name": getattr(trainer_class, "_optimizer_name", None),
    }
    given: object = optimizer
    if isinstance(given, Optimizer):
        settings["_manage_options"]["optimizer"] = given
    elif isinstance(given, str) and given in OPTIMIZERS:
        settings["_optimizer_name"] = given
    elif given is not None:
        raise InvalidArgumentError(f'optimizer is "adamw", "adamw8bit" or None, not {given!r}')

    # Scripts read the signature to learn which arguments their version of the class takes.
    @functools.wraps(trainer_class.__init__)
    def new(asked: type, *args: Any, **kwargs: Any) -> object:
        inherited = super(managed, asked).__new__
        if inherited is object.__new__:
            return object.__new__(with_mixins(asked))
        return inherited(with_mixins(asked), *args, **kwargs)

    managed: Any = type(trainer_class.__name__, (trainer_class,), settings | {"__new__": new})
    return cast("type[T]", managed)


def with_mixins(asked: Any) -> type:
    """The class of the objects that a result of `managed_trainer`, or a subclass of one, makes."""
    if issubclass(asked, TrainerModels):
        return cast(type, asked)
    if "_with_mixins" not in vars(asked):

        @functools.wraps(asked.__init__)
        def initialise(self: TrainerModels, *args: Any, **kwargs: Any) -> None:
            TrainerModels.__init__(self, *args, **kwargs)

        bases = (TrainerModels, TrainerOptimizer, TrainerFiles, asked)
        asked._with_mixins = type(asked.__name__, bases, {"__init__": initialise})
    return cast(type, asked._with_mixins)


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

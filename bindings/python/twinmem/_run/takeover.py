"""Makes each Trainer that a program builds a managed one."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from twinmem import _core
from twinmem._runtime.runtime import Runtime
from twinmem.integrations.trainer import managed_trainer, with_mixins


def take_over(trainer_class: Any, variable: str) -> None:
    """It covers the subclasses too, and acts while the environment has `variable`."""

    # Python cannot give a class its default `__new__` back, so this one stays.
    @functools.wraps(trainer_class.__init__)
    def new(asked: type, *_: object, **__: object) -> object:
        if variable not in os.environ:
            return object.__new__(asked)
        return object.__new__(_managed(asked, os.environ[variable]))

    trainer_class.__new__ = staticmethod(new)


def _managed(trainer_class: type, settings_json: str) -> type:
    settings = json.loads(settings_json)
    base: Any = with_mixins(managed_trainer(trainer_class, **settings["options"]))

    class Managed(base):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # A child process can outlive the command, which then has removed the folder.
            if (receipt := Path(settings["receipt"])).parent.exists():
                receipt.touch()
            super().__init__(*args, **kwargs)

        def train(self, *args: Any, **kwargs: Any) -> Any:
            result = super().train(*args, **kwargs)
            print(f"twinmem run: {_summary(self.twinmem)}", file=sys.stderr)
            return result

    Managed.__name__ = Managed.__qualname__ = trainer_class.__name__
    return Managed


def _summary(runtime: Runtime) -> str:
    totals, size = runtime.totals, _core.format_bytes
    return (
        f"{totals.iteration} steps on {runtime.managed_device.name} moved "
        f"{size(totals.move_volume)}. The peaks were {size(totals.peak_model_bytes)} of model data "
        f"and {size(totals.peak_device_bytes)} in all on the device, and "
        f"{size(totals.peak_host_bytes)} on the host"
    )

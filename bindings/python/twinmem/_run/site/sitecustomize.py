"""Waits for a program to import the Trainer of transformers.

Importing it beforehand would come too early for a script that sets variables such as `HF_HOME`.
Python runs this file when a child process of `twinmem run` starts, as the one of `trl sft` does, so
it imports only the standard library.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

#: JSON with the "options" of `managed_trainer`, the Python environment's "prefix", and the path of
#: a "receipt", which is a file that any process writes to once it has managed a Trainer.
VARIABLE = "TWINMEM_RUN"
_MODULE = "transformers.trainer"


def _take_over(module: ModuleType) -> None:
    from twinmem._run.takeover import take_over

    take_over(module.Trainer, VARIABLE)


class _TrainerFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_take_over(module: ModuleType) -> None:
            execute(module)
            _take_over(module)

        loader.exec_module = execute_and_take_over
        return spec


def await_trainer() -> None:
    if _MODULE in sys.modules:
        _take_over(sys.modules[_MODULE])
    elif not any(type(finder).__name__ == _TrainerFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _TrainerFinder())


def _run_hidden_namesake() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # Another environment may not have twinmem.
    if json.loads(os.environ.get(VARIABLE, "{}")).get("prefix") == sys.prefix:
        await_trainer()
    _run_hidden_namesake()

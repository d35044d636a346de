"""Runs a script or a module as `__main__`, the way Python's own command line does.

`runpy` would put `__main__` and `sys.argv` back when the last line has run. But threads and
`atexit` handlers go on after that, and pickle finds the script's classes through `__main__`.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import sys
from types import CodeType, ModuleType

from twinmem._errors import InvalidArgumentError


def run_script(path: str) -> None:
    path = os.path.join(os.getcwd(), path)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    _run_as_main(loader.source_to_code(loader.get_data(path), path), module)


def run_module(name: str) -> None:
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = importlib.util.find_spec(name)
    get_code = getattr(spec and spec.loader, "get_code", None)
    if spec is None or get_code is None or (code := get_code(name)) is None:
        raise InvalidArgumentError(f"there is no module {name} that Python can run")
    module = importlib.util.module_from_spec(spec)
    module.__name__ = "__main__"
    sys.argv[0] = spec.origin or name
    _run_as_main(code, module)


def _run_as_main(code: CodeType, module: ModuleType) -> None:
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = module
    exec(code, vars(module))

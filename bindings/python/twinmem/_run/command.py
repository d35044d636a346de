"""The arguments of `twinmem run`, and the environment in which its script runs."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinmem._errors import InvalidArgumentError
from twinmem._run.main_module import run_module, run_script
from twinmem._run.site import sitecustomize
from twinmem._tools import options
from twinmem.integrations.trainer_optimizer import OPTIMIZERS

_OPTIONS = (
    "optimizer device memory_limit model_data_limit host_limit disk disk_limit policy activations"
)


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script that uses the Trainer of transformers, unchanged",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENTS ...]",
        description="Runs a Python script or module, and gives each Trainer of transformers or TRL "
        "that it builds to twinmem.managed_trainer.",
        epilog="The exit code is the script's. It is 1 if twinmem refuses the script's Trainer, "
        "and 2 for wrong usage.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--optimizer", choices=OPTIMIZERS, help="twinmem's AdamW in place of the Trainer's own")
    add("--device", metavar="D", help="cuda, cuda:N or emulated (default: the Trainer's)")
    add("--memory-limit", type=options.size, metavar="L", help="a cap on all device memory")
    add("--model-data-limit", type=options.size, metavar="L", help="a cap on model data alone")
    add("--host-limit", type=options.size, metavar="L", help="a cap on pinned host memory")
    add("--disk", metavar="FOLDER", help="for what the host cannot hold")
    add("--disk-limit", type=options.size, metavar="L", help="a cap on what is kept there")
    add("--policy", metavar="P", help=f"{options.POLICY_HELP} (default: auto)")
    add("--activations", choices=("auto", "resident"), help="resident leaves them on the device")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a file, or a Python program on the PATH such as trl. All that follows is its own",
    )
    parser.set_defaults(run=_run, usage_error=parser.error)


def _run(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        arguments.usage_error("give a SCRIPT, or -m and a MODULE")
    given = {name: getattr(arguments, name) for name in _OPTIONS.split()}
    given = {name: value for name, value in given.items() if value is not None}
    target = program[0] if arguments.is_module else _find_script(program[0])
    folder = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    sys.argv = [target, *program[1:]]
    sys.path.insert(0, folder)
    if arguments.is_module:
        _check_module(target)
    with _managing_trainers(given):
        (run_module if arguments.is_module else run_script)(target)
    return 0


def _find_script(name: str) -> str:
    path = name if os.path.isfile(name) else shutil.which(name)
    if path is None:
        raise InvalidArgumentError(f"there is no script {name}")
    with open(path, "rb") as file:
        first_line = file.readline(1024)
    if b"\0" in first_line or first_line.startswith(importlib.util.MAGIC_NUMBER):
        raise InvalidArgumentError(f"{path} is no Python script. Give the script itself")
    return path


def _check_module(name: str) -> None:
    """It looks only for the top package, since finding a module inside would run that."""
    package = name.partition(".")[0]
    if not package or (package not in sys.modules and importlib.util.find_spec(package) is None):
        raise InvalidArgumentError(f"there is no module {name}")


@contextlib.contextmanager
def _managing_trainers(trainer_options: dict[str, str]) -> Iterator[None]:
    """In this process, and in the Python processes that it starts."""
    with tempfile.TemporaryDirectory(prefix="twinmem-run-") as folder:
        receipt = Path(folder, "managed")
        settings = {"options": trainer_options, "prefix": sys.prefix, "receipt": str(receipt)}
        paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
        variables = {
            sitecustomize.VARIABLE: json.dumps(settings),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        former = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            sitecustomize.await_trainer()
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(former)
            if not receipt.exists():
                print(
                    "twinmem run: nothing was managed, since the script built no Trainer of "
                    "transformers. A loop of its own needs a call of twinmem.manage",
                    file=sys.stderr,
                )

"""The `twinmem` command.

Each command is a module with `add_command(subparsers)`, which adds a parser and gives it a default
`run`: a function from the parsed arguments to the exit code.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import twinmem
from twinmem._run import command as run_command
from twinmem._tools import doctor, plan_command, replay_command, report_command

_COMMANDS = (doctor, plan_command, replay_command, report_command, run_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success and 1 on failure. Wrong usage exits with 2."""
    parser = argparse.ArgumentParser(prog="twinmem", description=twinmem.__doc__)
    parser.add_argument("--version", action="version", version=f"twinmem {twinmem.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_command(subparsers)
    parsed = parser.parse_args(arguments)
    try:
        # A user's script ends as it would under Python, whether by an interrupt or a broken pipe.
        code: int = parsed.run(parsed) if parsed.command == "run" else _run_tool(parsed)
    except twinmem.Error as error:
        print(f"twinmem {parsed.command}: {error}", file=sys.stderr)
        return 1
    return code


def _run_tool(parsed: argparse.Namespace) -> int:
    try:
        code: int = parsed.run(parsed)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code

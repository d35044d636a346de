"""`twinmem replay`: a table of policies and limits for a saved trace."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from twinmem import _core
from twinmem._core import Trace, format_bytes
from twinmem._errors import Error, InvalidArgumentError, OutOfMemoryError, PolicyError
from twinmem._report.diagnosis import format_seconds
from twinmem._tools import options
from twinmem._traces import ReplayResult, lower_bound_bytes, replay

Row = dict[str, Any]

_BUILT_INS = ("auto", "gemini", "lru", "const", "static", "cpu", "cuda")
_FIGURES = [field.name for field in dataclasses.fields(ReplayResult) if field.name != "timeline"]
_EXIT_CODES = """The exit code is 1 if the trace cannot be read, a policy fails, or none of the
policies keeps one of the limits. It is 2 for wrong usage."""


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="predict traffic and step time from a saved trace",
        description="Runs a saved trace through the placement code on a virtual clock, and gives a "
        "steady iteration's figures for each policy and limit. It needs no GPU.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("trace", metavar="TRACE", help="a file that rt.save_trace() wrote")
    parser.add_argument(
        "--policy",
        action="append",
        dest="policies",
        metavar="P",
        help=f"{options.POLICY_HELP}; may be repeated (default: every built-in)",
    )
    for name, meaning in (
        ("memory_limit", "a cap on all device memory, such as 24GiB"),
        ("model_data_limit", "a cap on model data alone"),
    ):
        parser.add_argument(
            "--" + name.replace("_", "-"),
            action="append",
            dest="limits",
            type=lambda text, name=name: {name: options.size(text)},
            metavar="L",
            help=f"{meaning}; each is replayed on its own (default: the traced limits)",
        )
    parser.add_argument(
        "--link-rate",
        type=options.rate,
        metavar="R",
        help="such as 25GB/s (default: the traced rates)",
    )
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    parser.set_defaults(run=_run)


def _limit_bytes(trace: Trace, limit: dict[str, str]) -> Row:
    if not limit:
        return {
            "memory_limit": trace.memory_limit_bytes,
            "model_data_limit": trace.model_data_limit_bytes,
        }
    given = {name: _core.size_bytes(size, name, trace.device_bytes) for name, size in limit.items()}
    return {"memory_limit": None, "model_data_limit": None, **given}


def _rows(
    trace: Trace, limit: dict[str, str], policies: Sequence[str], rate: int | None
) -> Iterator[tuple[Row, Error | None]]:
    try:
        bound = lower_bound_bytes(trace, **limit)
    except OutOfMemoryError:
        bound = None
    for policy in policies:
        row = {"policy": policy, **_limit_bytes(trace, limit), **dict.fromkeys(_FIGURES)}
        row |= {"lower_bound_bytes": bound, "error": None}
        try:
            result = replay(trace, policy, **limit, bytes_per_second=rate, timeline=False)
        except (OutOfMemoryError, PolicyError) as error:
            yield row | {"error": str(error)}, error
        else:
            yield row | {name: getattr(result, name) for name in _FIGURES}, None


def _cells(row: Row) -> list[str]:
    bound = row["lower_bound_bytes"]
    return [
        row["policy"] + ("" if row["steady"] else " (never settles)"),
        format_bytes(row["h2d_bytes"]),
        format_bytes(row["d2h_bytes"]),
        f"{row['move_volume'] / bound:.2f}" if bound else "-",
        format_seconds(row["stall_seconds"]),
        format_seconds(row["step_seconds"]),
    ]


def _table(rows: list[Row]) -> str:
    first = rows[0]
    limits = [
        f"{name} {format_bytes(first[name])}"
        for name in ("memory_limit", "model_data_limit")
        if first[name] is not None
    ]
    title = ", ".join(limits) or "no limit"
    if first["lower_bound_bytes"] is None:
        return f"{title}: no policy fits\n  {first['error']}"
    cells = [["policy", "to device", "to host", "x bound", "stall", "step"]]
    cells += [_cells(row) for row in rows if row["error"] is None]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"{title}: any policy moves at least {format_bytes(first['lower_bound_bytes'])}"]
    for name, *figures in cells if len(cells) > 1 else []:
        lines.append(
            "  " + "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        )
    lines += [f"  {row['policy']}: {row['error']}" for row in rows if row["error"] is not None]
    return "\n".join(lines)


def _run(arguments: argparse.Namespace) -> int:
    if not arguments.trace:
        raise InvalidArgumentError("the trace's path is empty")
    trace = Trace.load(arguments.trace)
    if not trace.timed:
        print("The trace has no compute times, so a step is its stalls alone.", file=sys.stderr)
    tables = []
    failed = False
    for limit in arguments.limits or [{}]:
        policies = arguments.policies or _BUILT_INS
        rows, errors = zip(*_rows(trace, limit, policies, arguments.link_rate), strict=True)
        failed |= None not in errors or any(isinstance(error, PolicyError) for error in errors)
        tables.append(list(rows))
    if arguments.json:
        print(json.dumps([row for rows in tables for row in rows], indent=2))
    else:
        print("\n\n".join(map(_table, tables)))
    return int(failed)

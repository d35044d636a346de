"""`twinmem report`: a saved trace's bottleneck, as text and as a page."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from twinmem._errors import InvalidArgumentError
from twinmem._report.report import report
from twinmem._tools import options


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="name a saved trace's bottleneck, and draw its iteration",
        description="Replays a saved trace, and names its bottleneck and one change worth making. "
        "With no limit, those that the trace was recorded under hold.",
        epilog="The exit code is 1 if the trace cannot be read or does not fit, and 2 for wrong "
        "usage.",
    )
    add = parser.add_argument
    add("trace", metavar="TRACE", help="a file that rt.save_trace() wrote")
    add("--html", metavar="FILE", help="also write a page with the plots")
    add("--perfetto", metavar="FILE", help="also write a timeline for Perfetto")
    add("--policy", default="auto", metavar="P", help=f"{options.POLICY_HELP} (default: auto)")
    add("--memory-limit", type=options.size, metavar="L", help="a cap on all device memory")
    add("--model-data-limit", type=options.size, metavar="L", help="a cap on model data alone")
    add("--link-rate", type=options.rate, metavar="R", help="such as 25GB/s")
    add("--json", action="store_true", help="print one object")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    paths = [
        path for path in (arguments.trace, arguments.html, arguments.perfetto) if path is not None
    ]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InvalidArgumentError("the trace, --html and --perfetto must be different files")
    answer = report(
        arguments.trace,
        arguments.policy,
        memory_limit=arguments.memory_limit,
        model_data_limit=arguments.model_data_limit,
        bytes_per_second=arguments.link_rate,
    )
    if arguments.html is not None:
        answer.save_html(arguments.html)
    if arguments.perfetto is not None:
        answer.save_perfetto(arguments.perfetto)
    print(json.dumps(answer.to_dict(), indent=2) if arguments.json else answer)
    return 0

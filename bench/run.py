"""Runs twinmem beside its peers on a GPU, and adds to the results file after every row.

Each table comes from one host and one commit. On the same ones, a run measures only the rows that
the table lacks. On others, the table starts anew. publish.py then writes the docs.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

import half_link
import harness
import origin
import peer_ops
import results
import runner
import tables
from results import Record
from runner import Row, Table

#: transformers or Accelerate import these whenever they are installed, and they start CUDA.
EAGER_PACKAGES = ("torchao", "bitsandbytes", "deepspeed")
SPARE_RAM_BYTES = 512 << 20
LEAST_TIMEOUT_SECONDS = 180


def show_only(packages: Collection[str]) -> None:
    """Makes the other eager packages look as if they were not installed."""
    for name in EAGER_PACKAGES:
        if sys.modules.get(name) is None:
            sys.modules.pop(name, None)
            if name not in packages:
                sys.modules[name] = None  # type: ignore[assignment]


def import_ahead() -> None:
    """Spares each forked process the slow imports."""
    # These look for DeepSpeed now, and import it only when they run.
    show_only(["deepspeed"])
    for module in ("transformers.models.llama.modeling_llama", "transformers.trainer"):
        importlib.import_module(module)


def with_packages(packages: Collection[str], measure: Callable[[], Record]) -> Record:
    show_only(packages)
    for name in packages:
        importlib.import_module(name)
    return measure()


def measure_origin(commit: str, tiny: bool) -> tuple[Record, bool]:
    """Also whether forking works. It does not if some other package has started CUDA."""
    for fork in (True, False):
        found = harness.in_own_process(origin.measure, fork=fork)
        if "error" not in found:
            del found["gpu"]
            return found | {"commit": commit, "tiny": tiny}, fork
    raise SystemExit(f"The benchmarks need a GPU. {found['error']}")


def measure_row(fork: bool, row: Row) -> Record:
    measure = functools.partial(with_packages, row.packages, row.measure)
    run = functools.partial(
        harness.in_own_process,
        most_seconds=max(LEAST_TIMEOUT_SECONDS, 2.5 * row.seconds),
        spare_ram_bytes=SPARE_RAM_BYTES,
    )
    if not row.half_link:
        return run(measure, fork=fork)
    with half_link.preloaded():
        return run(functools.partial(half_link.with_link_rate, measure), fork=False)


def print_list(all_tables: dict[str, Table], with_rows: bool) -> None:
    print("Estimated seconds on an H100, with all settings and with --first-settings:")
    for name, table in all_tables.items():
        whole, first = (
            sum(row.seconds for row in rows) for rows in (table.rows, table.first_settings())
        )
        print(f"{name:13}{whole:5.0f}{first:5.0f}  {table.title}{' (if named)' * table.optional}")
        for row in table.rows if with_rows else ():
            print(f"{row.seconds:18.0f}       {name}:{row.key}")


def select(all_tables: dict[str, Table], names: list[str]) -> dict[str, list[Row] | None]:
    """For each table, the rows to measure again, or None to complete it."""
    chosen: dict[str, list[Row] | None] = {}
    for each in names:
        name, colon, start = each.partition(":")
        if name not in all_tables:
            raise SystemExit(f"There is no table {name}. The tables: {', '.join(all_tables)}")
        rows = [row for row in all_tables[name].rows if row.key.startswith(start)]
        rows = [row for row in rows if row.key == start] or rows
        if not rows:
            raise SystemExit(f"No row of {name} starts with {start}. `--list {name}` shows them")
        chosen[name] = [*(chosen.get(name) or []), *rows] if colon else None
    return chosen


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "tables",
        nargs="*",
        help="TABLE, or TABLE:ROW to measure anew that row or all that start so",
    )
    add("--list", action="store_true", help="print the tables, or the rows of those named")
    add("--results", type=Path, help=f"by default bench/{results.PATH.name}; traces go beside it")
    add("--commit", help="by default, the checkout's")
    add("--anew", action="store_true", help="measure again the rows that are there")
    add("--first-settings", action="store_true", help="leave further settings for a later run")
    add("--within", type=float, default=math.inf, help="start no row that would end later, in s")
    add("--timelines", type=Path, help="a folder for twinmem's GPU timelines")
    add("--tiny", action="store_true", help="try all tables at once, with tiny shapes")
    options = parser.parse_args()
    if options.tiny and options.results and options.results.resolve() == results.PATH.resolve():
        parser.error(f"the results of --tiny do not belong in {options.results}")
    if options.tiny and not options.results:
        options.results = Path(tempfile.mkdtemp(), "results.json")
    options.results = options.results or results.PATH
    return options


def main() -> None:
    options = parse()
    deadline, path = time.monotonic() + options.within, options.results
    all_tables = tables.all_tables(
        tables.Options(options.tiny, path.parent / "traces", options.timelines)
    )
    usual = [name for name, table in all_tables.items() if options.tiny or not table.optional]
    chosen = select(all_tables, options.tables or usual)
    if options.list:
        named = {name: all_tables[name] for name in chosen} if options.tables else all_tables
        print_list(named, with_rows=bool(options.tables))
        return
    if not (commit := options.commit or origin.commit()):
        raise SystemExit("This is no git checkout, so name its commit with --commit")
    if options.timelines:
        options.timelines.mkdir(parents=True, exist_ok=True)
    import_ahead()
    here, fork = measure_origin(commit, options.tiny)
    runs, packages = [], set()
    for name, named_rows in chosen.items():
        table = all_tables[name]
        try:
            record = runner.open_table(path, name, table, here, whole=named_rows is None)
        except runner.MixedOriginError as error:
            raise SystemExit(error) from None
        rows = table.first_settings() if options.first_settings else table.rows
        rows = named_rows or (rows if options.anew else runner.lacking(record, rows))
        packages |= {package for row in rows for package in row.packages}
        measure = functools.partial(measure_row, fork)
        runs.append(
            functools.partial(runner.run_rows, path, name, table, record, rows, measure, deadline)
        )
    peer_ops.compile_for(packages & here["packages"].keys())
    if options.tiny:
        # Their times mean nothing, so the tables may share the machine.
        workers = [multiprocessing.get_context("fork").Process(target=run) for run in runs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    else:
        for run in runs:
            run()
    finish(path, chosen)


def finish(path: Path, names: Collection[str]) -> None:
    """Lists the rows that failed. Running out of memory is a result, but the rest are errors."""
    errors = [
        f"{name}:{key}: {row['status']}: {row['error']}"
        for name, table in results.load(path).items()
        for key, row in table["rows"].items()
        if name in names and "error" in row and not row["status"].startswith("out of")
    ]
    print(*errors, f"The results are in {path}", sep="\n")
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()

"""Measures the rows that a table lacks, and saves the results after each."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path

import results
from results import MEASURED, NOT_RUN, Record


@dataclasses.dataclass(frozen=True)
class Row:
    #: Its name on the command line and in the results.
    key: str
    system: str
    #: "ours", "peer", or "reference" for one that runs with no limit.
    role: str
    setting: str
    measure: Callable[[], Record]
    #: About how long it takes on an H100, with its set-up.
    seconds: float
    packages: Collection[str] = ()
    #: The sequence length, in a table of lengths.
    tokens: int | None = None
    #: Whether it runs with the link at half its rate.
    half_link: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    #: "steps", "lengths" or "policies".
    kind: str = "steps"
    #: Tables that name the same picture are its panels.
    picture: str | None = None
    #: The least step time, from the row "compute" and the host's rates.
    floor: Callable[[Record, Record], float] | None = None
    #: Whether it runs only when it is named.
    optional: bool = False

    def first_settings(self) -> list[Row]:
        first = {row.system: row.setting for row in reversed(self.rows)}
        return [row for row in self.rows if row.setting == first[row.system]]


class MixedOriginError(Exception):
    pass


def _description(row: Row) -> Record:
    fields: Record = {"system": row.system, "role": row.role, "setting": row.setting}
    fields["packages"] = sorted(row.packages)
    return fields | ({"tokens": row.tokens} if row.tokens else {})


def open_table(path: Path, name: str, table: Table, origin: Record, whole: bool) -> Record:
    """The saved table if it has the same origin. Otherwise it starts anew, if it is run `whole`."""
    saved = results.load(path).get(name)
    if saved and (changed := results.differences(saved["origin"], origin)):
        message = f"{name} was measured with another {' and '.join(changed)}"
        if not whole:
            raise MixedOriginError(f"{message}. Run the whole table, or use another results file")
        print(f"{message}, so it starts anew", flush=True)
        saved = None
    if saved:
        origin = saved["origin"] | {"packages": saved["origin"]["packages"] | origin["packages"]}
    known = saved["rows"] if saved else {}
    rows = {
        row.key: known.get(row.key, {"status": NOT_RUN}) | _description(row) for row in table.rows
    }
    about = {"title": table.title, "kind": table.kind, "picture": table.picture}
    return (saved or {}) | about | {"origin": origin, "rows": rows}


def lacking(record: Record, rows: list[Row]) -> list[Row]:
    """A failure counts as a result, unless it was for a package that may be there by now."""
    return [row for row in rows if record["rows"][row.key]["status"] in (NOT_RUN, "not installed")]


def _failed_when_shorter(record: Record, row: Row) -> bool:
    return row.tokens is not None and any(
        (other["system"], other["setting"]) == (row.system, row.setting)
        and other["tokens"] < row.tokens
        and other["status"] not in (MEASURED, NOT_RUN)
        for other in record["rows"].values()
    )


def run_rows(
    path: Path,
    name: str,
    table: Table,
    record: Record,
    rows: list[Row],
    measure: Callable[[Row], Record],
    deadline: float = math.inf,
) -> None:
    """A row that would end after `deadline`, on the monotonic clock, is left for another run."""
    for row in rows:
        start = time.monotonic()
        if _failed_when_shorter(record, row):
            continue
        if start + row.seconds > deadline:
            print(f"{name}:{row.key}: no time is left for it", flush=True)
            continue
        result = measure(row)
        status, spent = result.pop("failure", MEASURED), round(time.monotonic() - start, 1)
        result = _description(row) | {"status": status, "spent_seconds": spent} | result
        record["rows"][row.key] = result
        if table.floor and row.key == "compute" and status == MEASURED:
            record["floor_seconds"] = table.floor(result, record["origin"]["rates"])
        results.save(path, name, record)
        step = f", {result['step_seconds']:.3f} s a step" if "step_seconds" in result else ""
        print(f"{name}:{row.key}: {status} in {spent:.0f} s{step}", flush=True)

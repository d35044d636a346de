"""The results file. It describes itself, so tables and plots need nothing else.

Its "tables" each have a title, an "origin" and "rows". The origin is the host, the commit and the
versions of the packages. A row is one setting of one system, with a "status" and its figures.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PATH = Path(__file__).with_name("results.json")
FORMAT, VERSION = "twinmem-benchmarks", 1
#: Any other status is the "failure" of harness.in_own_process.
MEASURED, NOT_RUN = "measured", "not run"


def load(path: Path) -> dict[str, Record]:
    """The tables by name. A file that does not exist has none."""
    if not path.exists():
        return {}
    content = json.loads(path.read_text())
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of benchmark results")
    if content.get("version") != VERSION:
        raise ValueError(f"{path} has version {content.get('version')}, and this reads {VERSION}")
    tables: dict[str, Record] = content["tables"]
    return tables


def save(path: Path, name: str, table: Record) -> None:
    """Replaces one table. The file is whole at all times, also while others save theirs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        content = {"format": FORMAT, "version": VERSION, "tables": load(path) | {name: table}}
        # A list of numbers takes one line.
        text = re.sub(
            r"\[\n[-+\d.e,\s]+\]",
            lambda numbers: json.dumps(json.loads(numbers[0])),
            json.dumps(content, indent=1),
        )
        partial = path.with_suffix(".partial")
        partial.write_text(text + "\n")
        partial.replace(path)
    finally:
        os.close(folder)


def differences(old: Record, new: Record) -> list[str]:
    """What keeps rows of two origins out of one table. A package that was missing may be added."""
    found = [key for key in ("host", "commit", "tiny") if old[key] != new[key]]
    versions = old["packages"].items()
    return found + [name for name, each in versions if new["packages"].get(name, each) != each]


def tried(rows: list[Record]) -> list[Record]:
    return [row for row in rows if row["status"] != NOT_RUN]


def best(rows: list[Record]) -> Record:
    """The fastest of a system's settings. If none was measured, the first that was tried."""
    if measured := [row for row in rows if row["status"] == MEASURED]:
        return min(measured, key=lambda row: row["step_seconds"])
    return (tried(rows) or rows)[0]


def grouped(rows: list[Record], field: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for row in rows:
        groups.setdefault(row[field], []).append(row)
    return groups


def by_system(table: Record) -> dict[str, list[Record]]:
    return grouped(list(table["rows"].values()), "system")


def best_by_length(rows: list[Record]) -> dict[int, Record]:
    """One system's best setting at each length that it was tried at."""
    return {tokens: best(group) for tokens, group in sorted(grouped(tried(rows), "tokens").items())}

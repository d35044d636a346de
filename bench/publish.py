"""Writes the tables and the pictures of docs/benchmarks.md from the results of run.py.

A table goes between the lines `<!-- table NAME -->` and `<!-- end of table -->`. The pictures go
beside the page, and need matplotlib. The exit code is 1 if a table or its markers are missing.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

import render
import results
from results import Record

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
START, END = r"<!-- table (\S+) -->", "<!-- end of table -->"
BLOCK = re.compile(rf"^({START})\n(?:(?!<!-- table ).*\n)*?{END}$", re.MULTILINE)


def fill(page: str, tables: dict[str, Record]) -> tuple[str, list[str]]:
    """The new page, and what could not be filled in. Text outside the markers stays as it is."""

    def block(match: re.Match[str]) -> str:
        table = tables.get(match[2])
        return f"{match[1]}\n{render.markdown(table)}\n{END}" if table else match[0]

    marked = [match[2] for match in BLOCK.finditer(page)]
    problems = [f"The page has no markers for {name}" for name in tables if name not in marked]
    problems += [f"The results have no table {name}" for name in marked if name not in tables]
    return BLOCK.sub(block, page), problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=results.PATH)
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--timelines", type=Path, nargs="+", help="files of run.py's --timelines")
    parser.add_argument("--no-pictures", dest="pictures", action="store_false")
    options = parser.parse_args()
    if not (tables := results.load(options.results)):
        parser.error(f"{options.results} has no results. run.py measures them")
    if options.page.resolve() == PAGE.resolve() and any(
        t["origin"]["tiny"] for t in tables.values()
    ):
        parser.error("the results of --tiny do not belong in the docs. Name another --page")
    page, problems = fill(options.page.read_text(encoding="utf-8"), tables)
    options.page.write_text(page, encoding="utf-8")
    if options.pictures:
        import plots

        plots.draw_tables([tables[name] for name in sorted(tables)], options.page.parent)
        if options.timelines:
            plots.draw_timelines(options.timelines, options.page.with_name("timeline.png"))
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

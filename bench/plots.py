"""Draws the pictures of docs/benchmarks.md. It needs matplotlib."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import results
from results import MEASURED, Record

OURS, PEER, REFERENCE = "#1f6fb2", "#8a8f98", "#c9cdd3"
COLOURS = {"ours": OURS, "peer": PEER, "reference": REFERENCE}
#: Lines need more to tell them apart than bars do, which have their names beside them.
PEER_LINES = ("#c8631c", "#3d8b5f", "#8456a8")


def _bars(table: Record) -> list[Record]:
    """The best of each system that was tried, the slowest first."""
    best = [results.best(rows) for rows in results.by_system(table).values()]
    return sorted(results.tried(best), key=lambda row: -row.get("step_seconds", float("inf")))


def _draw_steps(axes: Any, table: Record) -> None:
    rows = _bars(table)
    for place, row in enumerate(rows):
        text, end = row["status"], 0
        if row["status"] == MEASURED:
            text, end = f"{row['step_seconds']:.2f}", max(row["each_seconds"])
            axes.barh(place, row["step_seconds"], color=COLOURS[row["role"]])
            axes.hlines(place, min(row["each_seconds"]), end, color="black", linewidth=1)
        axes.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [row["system"] for row in rows])
    axes.set_ylim(-0.6, len(rows) - 0.4)
    axes.margins(x=0.1)
    axes.set_xlabel("Seconds a step")


def _draw_lengths(axes: Any, table: Record) -> None:
    """A cross ends the line of a system that ran out of memory at the next length."""
    colours, lengths = iter(PEER_LINES * len(table["rows"])), set()
    for system, rows in results.by_system(table).items():
        tried = list(results.best_by_length(rows).values())
        if not (measured := [row for row in tried if row["status"] == MEASURED]):
            continue
        role = rows[0]["role"]
        colour = next(colours) if role == "peer" else OURS if role == "ours" else PEER
        x = [row["tokens"] // 1024 for row in measured]
        y = [row["tokens_per_second"] for row in measured]
        axes.plot(x, y, "--" if role == "reference" else "-", marker=".", c=colour, label=system)
        if tried[-1]["status"].startswith("out of"):
            axes.plot(x[-1], y[-1], "x", color=colour, markersize=11, markeredgewidth=2)
        lengths.update(x)
    axes.set_xticks(sorted(lengths), [f"{length}K" for length in sorted(lengths)])
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Tokens in the sequence. After a cross, the next length runs out of memory")
    axes.set_ylabel("Tokens a second")
    axes.legend(frameon=False)


def draw_tables(tables: list[Record], folder: Path) -> None:
    for picture, panels in results.grouped(tables, "picture").items():
        if picture is None:
            continue
        heights = [len(_bars(t)) * 0.3 + 0.5 if t["kind"] == "steps" else 3 for t in panels]
        figure = Figure(figsize=(9, sum(heights) + 0.6 * len(panels)), layout="constrained")
        grid = figure.add_gridspec(len(panels), height_ratios=heights)
        for place, table in enumerate(panels):
            axes = figure.add_subplot(grid[place])
            (_draw_steps if table["kind"] == "steps" else _draw_lengths)(axes, table)
            host = table["origin"]["host"]
            title = f"{table['title']}\n{host['gpu']}, host {host['id']}"
            axes.set_title(title, loc="left", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / picture, dpi=100)


def draw_timelines(timelines: list[Path], picture: Path) -> None:
    figure = Figure(figsize=(10, 1.9 * len(timelines)), layout="constrained")
    for row, path in enumerate(timelines):
        lanes = json.loads(path.read_text())
        axes = figure.add_subplot(len(timelines), 1, row + 1)
        for place, (lane, stretches) in enumerate(lanes.items()):
            spans = [(start, end - start) for start, end in stretches]
            axes.broken_barh(
                spans, (place - 0.35, 0.7), color=OURS if lane == "update" else PEER, linewidth=0.15
            )
        axes.set_yticks(range(len(lanes)), list(lanes))
        axes.set_title(f"{path.stem} tokens: three steps, in milliseconds", loc="left")
        axes.margins(x=0)
    figure.savefig(picture, dpi=100)

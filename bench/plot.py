"""Draws the pictures of docs/benchmarks.md from the output of compare.py. It needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

OURS, PEER, REFERENCE = "#1f6fb2", "#8a8f98", "#c9cdd3"
LABELS = {
    "compute": "Forward and backward alone",
    "resident": "PyTorch, all resident, no limit",
    "twinmem": "twinmem",
    "gemini": "twinmem, gemini policy",
    "fsdp2": "FSDP2",
    "zero2": "DeepSpeed ZeRO-2",
    "zero3": "DeepSpeed ZeRO-3, partial",
    "reflow": "DeepSpeed Reflow",
}


def label(system: str) -> str:
    name, _, option = system.partition(":")
    return f"{LABELS[name]} ({option})" if option else LABELS[name]


def draw_steps(results: Path, workloads: list[str], picture: Path) -> None:
    lines = [json.loads(line) for line in results.read_text().splitlines() if line.startswith("{")]
    groups = [
        [r for r in lines if r.get("workload") == name and "error" not in r] for name in workloads
    ]
    figure = Figure(
        figsize=(8, 0.3 * sum(map(len, groups)) + 0.8 * len(groups)), layout="constrained"
    )
    grid = figure.add_gridspec(len(groups), height_ratios=[len(group) for group in groups])
    for row, (name, group) in enumerate(zip(workloads, groups, strict=True)):
        group.sort(key=lambda result: -result["step_seconds"])
        systems = [result["system"].split(":")[0] for result in group]
        colours = [
            OURS
            if s == "twinmem"
            else REFERENCE
            if s in ("compute", "resident", "gemini")
            else PEER
            for s in systems
        ]
        axes = figure.add_subplot(grid[row])
        bars = axes.barh(
            [label(r["system"]) for r in group], [r["step_seconds"] for r in group], color=colours
        )
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_title(f"{name} tokens: seconds a step", loc="left")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the lines that compare.py printed")
    parser.add_argument("timelines", type=Path, nargs="+", help="files from its --timelines")
    parser.add_argument("--workloads", nargs="+", default=["3B-8K", "3B-32K", "7B-16K"])
    parser.add_argument("--into", type=Path, default=Path("docs"))
    options = parser.parse_args()
    draw_steps(options.results, options.workloads, options.into / "step-times.png")
    draw_timelines(options.timelines, options.into / "timeline.png")


if __name__ == "__main__":
    main()

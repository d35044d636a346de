"""Draws a report as one HTML page with inline SVG. Every text from a trace is escaped."""

from __future__ import annotations

import bisect
import html
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from twinmem._core import Trace, format_bytes
from twinmem._report.diagnosis import KINDS, activations_text, format_seconds
from twinmem._report.disk import disk_text
from twinmem._traces import Span, Timeline

# The plots share one time axis, this many units wide, with room for labels on its left.
_WIDTH = 900
_LEFT = 112
_MOST_ROWS = 2000
_LINE_HEIGHT = 110
_LAYERS = {**KINDS, "rest": "Activations in use and other memory"}
_PASSES = {
    "outside": "Before the forward",
    "inference": "Inference",
    "training": "Forward and backward",
    "after_backward": "After backward",
    "step": "Step",
}

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2026; --faint: #5c6570; --line: #d9dde2; --paper: #fff;
  --weight: #2b6cb0; --gradient: #e08a1e; --optimizer_state: #2f9470; --other: #8a63b8;
  --activation: #c9608f; --rest: #b9c0c9;
  --stall: #d03b3b; --compute: #4a5361; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ed; --faint: #9aa4b0; --line: #363c45;
  --paper: #16191e; --weight: #5596db; --rest: #59626e; --stall: #ef6464; --compute: #aab3bf; } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1040px; margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0 0 4px; } h2 { font-size: 16px; margin: 22px 0 4px; }
p { margin: 4px 0; } .note, dt, th { color: var(--faint); font-size: 13px; font-weight: normal; }
dl { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 14px 0; }
dd { margin: 0; font-size: 19px; }
.wide { overflow-x: auto; } svg { display: block; width: 100%; min-width: 720px; }
svg text { font-size: 12px; fill: var(--faint); } svg line { stroke: var(--line); }
svg .limit { stroke: var(--stall); stroke-dasharray: 6 4; } svg .row:hover { fill: var(--ink); }
svg .inside text { fill: var(--ink); } svg polyline { fill: none; stroke: var(--weight); }
.key { margin-right: 16px; white-space: nowrap; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
td, th { padding: 3px 0 3px 24px; text-align: right; border-bottom: 1px solid var(--line); }
td:first-child, th:first-child { padding-left: 0; text-align: left; }
td i { display: block; float: left; height: 12px; }
"""
_STYLE += "".join(
    f".{name} {{ fill: var(--{name}); background: var(--{name}); }}\n"
    for name in (*_LAYERS, "stall", "compute")
)


def _text(x: float, y: float, words: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}">{html.escape(words)}</text>'


def _svg(label: str, height: float, parts: Iterable[str]) -> str:
    box = f"{-_LEFT} -10 {_LEFT + _WIDTH + 24} {height + 34:.0f}"
    svg = f'<svg viewBox="{box}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f'<div class="wide">{svg}</div>'


def _legend(names: Mapping[str, str]) -> str:
    keys = (
        f'<span class="key"><i class="{name}"></i>{label}</span>' for name, label in names.items()
    )
    return f'<p class="note">{" ".join(keys)}</p>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _ticks(most: float, unit: float = 1) -> list[float]:
    """Round values from zero up to `most`."""
    decade = 10 ** math.floor(math.log10(most / unit / 8))
    stride = unit * next(
        decade * each for each in (1, 2, 5, 10) if most / unit / (decade * each) <= 8
    )
    return [stride * count for count in range(int(most / stride) + 1)]


def _byte_axis(most: float, height: float) -> Iterator[str]:
    for tick in _ticks(max(most, 8), 1024 ** int(math.log(max(most / 8, 1), 1024))):
        y = height * (1 - tick / most)
        if y >= 0:
            yield f'<line x1="0" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
            yield _text(-8, y, format_bytes(round(tick)).replace(".00 ", " "))


class _Plots:
    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._tensors = trace.tensors
        self._kinds = [tensor.kind.value for tensor in self._tensors]
        self._fixed_bytes = trace.fixed_bytes
        self._timeline = timeline
        closing = [index for index, use in enumerate(trace.uses) if use.adjusts]
        ends = [0.0, *(period.end_seconds for period in timeline.periods)]
        starts = [ends[bisect.bisect_left(closing, each.start)] for each in trace.passes]
        self._passes = list(zip(trace.passes, starts, [*starts[1:], ends[-1]], strict=False))
        self._seconds = max(timeline.periods[-1].end_seconds, 1e-9)

    def _x(self, seconds: float) -> float:
        return _WIDTH * seconds / self._seconds

    def _time_axis(self, height: float) -> Iterator[str]:
        unit, name = (1, "s") if self._seconds > 5 else (1e-3, "ms")
        for tick in _ticks(self._seconds):
            x = self._x(tick)
            yield f'<line x1="{x:.1f}" x2="{x:.1f}" y1="0" y2="{height + 4:.1f}"/>'
            yield _text(x, height + 14, f"{tick / unit:g} {name}", "middle")

    def _bars(self, spans: Iterable[tuple[float, float]], y: float, height: float) -> str:
        """A path's data. Spans that the eye cannot tell apart are joined, and what trails past the
        iteration's end is drawn at its start, where it falls in the next one."""
        pieces = []
        for start, end in spans:
            lap = start // self._seconds * self._seconds
            left, right = self._x(start - lap), self._x(end - lap)
            pieces.append((left, min(right, _WIDTH)))
            if right > _WIDTH:
                pieces.append((0, min(right - _WIDTH, _WIDTH)))
        joined: list[list[float]] = []
        for left, right in sorted(pieces):
            if joined and left - joined[-1][1] < 0.05:
                joined[-1][1] = max(joined[-1][1], right)
            else:
                joined.append([left, right])
        return "".join(
            f"M{left:.2f} {y:.2f}H{right:.2f}v{height:.2f}H{left:.2f}z" for left, right in joined
        )

    def _levels(self) -> list[dict[str, int]]:
        """The bytes of each layer at the middle of each column of the plot."""
        periods = self._timeline.periods
        ends = [period.end_seconds for period in periods]
        events = sorted(
            (seconds, sign * self._tensors[span.id].bytes, self._kinds[span.id])
            for span in self._timeline.residency
            for seconds, sign in ((span.start_seconds, 1), (span.end_seconds, -1))
        )
        level = dict.fromkeys(_LAYERS, 0) | {"other": self._fixed_bytes}
        columns, done = [], 0
        for column in range(_WIDTH):
            seconds = self._seconds * (column + 0.5) / _WIDTH
            while done < len(events) and events[done][0] <= seconds:
                level[events[done][2]] += events[done][1]
                done += 1
            index = min(bisect.bisect(ends, seconds), len(periods) - 1)
            rest = periods[index].non_model_bytes
            # During a stall the period's own peak is still to come.
            if seconds < periods[index].start_seconds:
                rest = min(rest, periods[index - 1].non_model_bytes)
            columns.append(level | {"rest": max(rest - level["activation"], 0)})
        return columns

    def memory(self, limits: Mapping[str, int]) -> str:
        height, columns = 220, self._levels()
        peak = max(1, *(sum(column.values()) for column in columns))
        # A limit far above the peak would flatten the plot.
        limits = {name: size for name, size in limits.items() if size <= 3 * peak}
        most = 1.06 * max([peak, *limits.values()])
        parts = [*_byte_axis(most, height), *self._time_axis(height)]
        layers = list(_LAYERS)
        shown = {
            name: label
            for name, label in _LAYERS.items()
            if any(column[name] > peak / 500 for column in columns)
        }
        for name in reversed(shown):
            tops = (
                sum(column[each] for each in layers[: layers.index(name) + 1]) for column in columns
            )
            steps = "".join(f"V{height * (1 - top / most):.1f}h1" for top in tops)
            parts.append(
                f'<path class="{name}" d="M0 '
                f'{height}{steps}V{height}z"><title>{shown[name]}</title></path>'
            )
        for name, size in limits.items():
            y = height * (1 - size / most)
            parts.append(f'<line class="limit" x1="0" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>')
            parts.append(_text(_WIDTH, y - 10, f"{name} {format_bytes(size)}"))
        return _legend(shown) + _svg("Device memory over the iteration", height, parts)

    def _pass_lane(self, y: float) -> Iterator[str]:
        yield _text(-8, y + 9, "Passes")
        for each, start, end in self._passes:
            name = _PASSES[each.kind] + (f" of {each.module}" if each.module else "")
            left, width = self._x(start), max(self._x(end - start) - 1, 0.5)
            yield (
                f'<path class="rest" d="M{left:.2f} {y}h{width:.2f}v18H{left:.2f}z">'
                f"<title>{html.escape(name)}</title></path>"
            )
            if width > 7 * len(name):
                yield f'<g class="inside">{_text(left + width / 2, y + 9, name, "middle")}</g>'

    def lanes(self) -> str:
        timeline = self._timeline

        def by_kind(spans: list[Span]) -> dict[str, list[tuple[float, float]]]:
            return {
                kind: [span[1:] for span in spans if self._kinds[span.id] == kind] for kind in KINDS
            }

        lanes = {
            "Compute": {"compute": [period[:2] for period in timeline.periods]},
            "Stalls": {"stall": [span[1:] for span in timeline.stalls]},
            "To the device": by_kind(timeline.fetches),
            "To the host": by_kind(timeline.write_backs),
        }
        height = 24 * (len(lanes) + bool(self._passes))
        parts = list(self._time_axis(height))
        if self._passes:
            parts += self._pass_lane(24 * len(lanes))
        for row, (label, layers) in enumerate(lanes.items()):
            parts.append(_text(-8, 24 * row + 9, label))
            parts += [
                f'<path class="{name}" d="{self._bars(spans, 24 * row, 18)}"/>'
                for name, spans in layers.items()
                if spans
            ]
        return _svg("Compute, stalls and copies", height, parts)

    def tensors(self) -> str:
        spans: dict[int, list[tuple[float, float]]] = {}
        for span in self._timeline.residency:
            spans.setdefault(span.id, []).append(span[1:])
        sizes = [tensor.bytes for tensor in self._tensors]
        existing = [index for index, size in enumerate(sizes) if size]
        shown = sorted(sorted(existing, key=lambda index: -sizes[index])[:_MOST_ROWS])
        total = sum(sizes[index] for index in shown)
        parts, y = [], 0.0
        for kind, label in KINDS.items():
            top = y
            for index in (index for index in shown if self._kinds[index] == kind):
                height = min(420 * sizes[index] / total, 24)
                title = html.escape(f"{self._tensors[index].name} ({format_bytes(sizes[index])})")
                bars = self._bars(spans.get(index, []), y, height)
                parts.append(f'<path class="row {kind}" d="{bars}"><title>{title}</title></path>')
                y += height
            if y > top:
                parts.append(_text(-8, (top + y) / 2, label))
                y = max(y, top + 8) + 8
        note = (
            "Each tensor is a row as high as it is large, filled while it is on the device. "
            "Point at a row for its name."
        )
        if len(shown) < len(existing):
            note += f" These are the largest {len(shown):,} of {len(existing):,}."
        return f'<p class="note">{note}</p>' + _svg(
            "Where each tensor is", y, [*self._time_axis(y), *parts]
        )


def _volumes(figures: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> str:
    note = "As measured. Pale iterations did not keep to a trace."
    if not history:
        note = (
            "A saved trace gives only the steady iteration. The page of a running job shows each "
            "one."
        )
        history = [{**figures, "iteration": "steady", "steady": True}]
    height, most = 110, 1.05 * max(1, *(stats["move_volume"] for stats in history))
    width = _WIDTH / max(len(history), 12)
    parts = list(_byte_axis(most, height))
    for place, stats in enumerate(history):
        y = float(height)
        for name, key, way in (("compute", "h2d_bytes", "device"), ("other", "d2h_bytes", "host")):
            tall = height * stats[key] / most
            y -= tall
            title = f"Iteration {stats['iteration']}: {format_bytes(stats[key])} to the {way}"
            parts.append(
                f'<rect class="{name}" x="{(place + 0.1) * width:.2f}" y="{y:.1f}" '
                f'width="{0.8 * width:.2f}" '
                f'height="{tall:.1f}" '
                f'opacity="{1 if stats["steady"] else 0.45}"><title>{title}</title></rect>'
            )
        if place % math.ceil(len(history) / 15) == 0:
            parts.append(
                _text((place + 0.5) * width, height + 14, str(stats["iteration"]), "middle")
            )
    legend = _legend({"compute": "To the device", "other": "To the host"})
    return f'<p class="note">{note}</p>{legend}' + _svg("Move volume per iteration", height, parts)


def _line(label: str, axis: Iterable[str], shares: Sequence[float]) -> str:
    """Draws a share of the height for each iteration, above the same places as `_volumes`."""
    width = _WIDTH / max(len(shares), 12)
    points = " ".join(
        f"{(place + side) * width:.2f},{_LINE_HEIGHT * (1 - share):.1f}"
        for place, share in enumerate(shares)
        for side in (0, 1)
    )
    line = f'<polyline stroke-width="2" points="{points}"/>'
    return f'<p class="note">{label}</p>' + _svg(label, _LINE_HEIGHT, [*axis, line])


def _host(history: Sequence[Mapping[str, Any]]) -> str:
    most = 1.05 * max(1, *(stats["peak_host_bytes"] for stats in history))
    plots = _line(
        "Pinned host memory in each iteration",
        _byte_axis(most, _LINE_HEIGHT),
        [stats["peak_host_bytes"] / most for stats in history],
    )
    shares = [stats["cpu_share"] for stats in history]
    if any(shares):
        levels = {share: _LINE_HEIGHT * (1 - share) for share in (0, 0.25, 0.5, 0.75, 1)}
        axis = (
            f'<line x1="0" x2="{_WIDTH}" y1="{y}" y2="{y}"/>{_text(-8, y, f"{share:.0%}")}'
            for share, y in levels.items()
        )
        plots += _line("The share of the updates that ran on the CPU", axis, shares)
    return plots


def _policies(figures: Mapping[str, Any]) -> str:
    longest = max(1e-9, *(each["step_seconds"] for each in figures["policies"].values()))
    bound, rows = figures["lower_bound_bytes"], []
    for policy, each in sorted(
        figures["policies"].items(), key=lambda item: item[1]["step_seconds"]
    ):
        stall = each["stall_seconds"]
        parts = (("compute", max(each["step_seconds"] - stall, 0)), ("stall", stall))
        name = html.escape(policy)
        rows.append(
            [
                f"<b>{name}</b>" if policy == figures["policy"] else name,
                format_bytes(each["move_volume"]),
                f"{each['move_volume'] / bound:.2f}" if bound else "-",
                format_seconds(stall),
                format_seconds(each["step_seconds"]),
                "".join(
                    f'<i class="{part}" style="width:{300 * seconds / longest:.0f}px"></i>'
                    for part, seconds in parts
                ),
            ]
        )
    return _table(["Policy", "Moved", "Times the lower bound", "Stalls", "Step", ""], rows)


def render(
    figures: Mapping[str, Any],
    trace: Trace,
    timeline: Timeline,
    history: Sequence[Mapping[str, Any]],
) -> str:
    """`figures` is a report's `to_dict()`."""
    plots = _Plots(trace, timeline)
    limits = {name: figures[name] for name in ("memory_limit", "model_data_limit") if figures[name]}
    tiles = {
        "Policy": figures["policy"],
        "Predicted step": format_seconds(figures["step_seconds"]),
        "Stalls": format_seconds(figures["stall_seconds"]),
        "To the device": format_bytes(figures["h2d_bytes"]),
        "To the host": format_bytes(figures["d2h_bytes"]),
        "Peak memory": format_bytes(figures["peak_device_bytes"]),
    }
    if figures["measured"]:
        tiles["Measured stalls"] = format_seconds(figures["measured"]["stall_seconds"])
    homes = (
        [KINDS[kind], *map(format_bytes, row.values())] for kind, row in figures["homes"].items()
    )
    sections = {
        "Device memory": plots.memory(limits),
        "Copies and stalls": plots.lanes(),
        "Where each tensor is": plots.tensors()
        + _table(["", "On the device", "Moves each step", "On the host"], homes)
        + f"<p>{activations_text(figures['activations'])}</p>"
        + (f"<p>{disk_text(figures['disk'])}</p>" if figures["disk"] else ""),
        "Move volume per iteration": _volumes(figures, history),
        **({"The host": _host(history)} if history else {}),
        "Policies that keep the limit": _policies(figures),
    }
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
            "style-src 'unsafe-inline'\">",
            f"<title>twinmem report</title>\n<style>{_STYLE}</style>",
            f"<h1>Bottleneck: {html.escape(figures['bottleneck'])}</h1>",
            f"<p>{html.escape(figures['advice'])}</p>\n<dl>",
            *(
                f"<div><dt>{name}</dt><dd>{html.escape(value)}</dd></div>"
                for name, value in tiles.items()
            ),
            "</dl>",
            *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items()),
            '<p class="note">The plots over time are a replay of the trace on a virtual '
            "clock.</p>\n</html>\n",
        ]
    )

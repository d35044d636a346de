"""Turns a table of the results file into Markdown."""

from __future__ import annotations

import replay_table
import results
from results import MEASURED, Record

GIB = 2**30


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _name(row: Record) -> str:
    return f"**{row['system']}**" if row["role"] == "ours" else str(row["system"])


def _status(row: Record) -> str:
    return str(row["status"][0].upper() + row["status"][1:])


def _spread(row: Record) -> str:
    each = row["each_seconds"]
    return f"{min(each):.3f} to {max(each):.3f} s, of {len(each)}"


def _gib(size: int | None) -> str:
    return "" if size is None else f"{size / GIB:.1f} GiB"


def _loss(row: Record) -> str:
    loss = row["losses"][-1] if "losses" in row else row.get("mean_loss")
    # The row that times its forward has no optimizer, so its loss compares with no other.
    return "" if loss is None or "forward_seconds" in row else f"{loss:.4f}"


def _outcome(row: Record) -> str:
    return f"{row['step_seconds']:.3f} s" if row["status"] == MEASURED else str(row["status"])


def _steps(table: Record) -> list[str]:
    systems = results.by_system(table).values()
    shown = [results.best(rows) for rows in systems]
    ours = next((row for row in shown if row["role"] == "ours" and row["status"] == MEASURED), None)
    loss = "Mean loss" if any("mean_loss" in row for row in shown) else "Loss at step 3"
    header = ["System", "Setting", "Step", "Spread", "Ratio", "Peak device", "Peak host", loss]
    lines = []
    for row in shown:
        cells = [_name(row), row["setting"], _status(row), "", "", "", "", ""]
        if row["status"] == MEASURED:
            ratio = f"{row['step_seconds'] / ours['step_seconds']:.2f}" if ours else ""
            peaks = (_gib(row[f"peak_{place}_bytes"]) for place in ("device", "host"))
            cells[2:] = [_outcome(row), _spread(row), ratio, *peaks, _loss(row)]
        lines.append(cells)
    # A column that is empty throughout is left out.
    kept = [column for column in range(len(header)) if any(cells[column] for cells in lines)]
    text = _markdown([header[c] for c in kept], [[cells[c] for c in kept] for cells in lines])
    notes = []
    if ours and (floor := table.get("floor_seconds")):
        over = ours["step_seconds"] / floor
        notes.append(f"The floor is {floor:.3f} s, and twinmem takes {over:.2f} times that.")
    if rates := [row["link_bytes_per_second"] for row in shown if "link_bytes_per_second" in row]:
        notes.append(f"The halved link carried {max(rates) / 1e9:.0f} GB/s up.")
    others = [
        f"{row['system']} ({row['setting'] or 'defaults'}): {_outcome(row)}"
        for rows, best in zip(systems, shown, strict=True)
        for row in results.tried(rows)
        if row is not best
    ]
    if others:
        notes.append(f"Also tried: {'; '.join(others)}.")
    return [text, " ".join(notes)]


def _length(tokens: int) -> str:
    return f"{tokens // 1024}K"


def _speed(row: Record | None) -> str:
    if row is None or row["status"] != MEASURED:
        return _status(row) if row else ""
    spread = (max(row["each_seconds"]) - min(row["each_seconds"])) / row["step_seconds"]
    return f"{row['tokens_per_second']:,.0f} ({spread:.0%})"


def _by_length(rows: list[Record]) -> str:
    def speed(row: Record) -> str:
        return f"{row['tokens_per_second']:,.0f}" if row["status"] == MEASURED else row["status"]

    return ", ".join(f"{speed(row)} at {_length(row['tokens'])}" for row in rows)


def _lengths(table: Record) -> list[str]:
    systems = list(results.by_system(table).values())
    series = [results.best_by_length(rows) for rows in systems]
    lengths = sorted({tokens for best in series for tokens in best})
    lines, settings = [], []
    for rows, best in zip(systems, series, strict=True):
        lines.append([_name(rows[0]), *(_speed(best.get(tokens)) for tokens in lengths)])
        measured = [row for row in best.values() if row["status"] == MEASURED]
        if len(results.grouped(rows, "setting")) > 1 and measured:
            chosen = [
                f"{setting or 'defaults'} at {', '.join(_length(row['tokens']) for row in group)}"
                for setting, group in results.grouped(measured, "setting").items()
            ]
            settings.append(f"The best settings of {rows[0]['system']}: {'; '.join(chosen)}.")
        settings += [
            f"Also tried: {tried[0]['system']} ({setting or 'defaults'}): {_by_length(tried)}."
            for setting, tried in results.grouped(results.tried(rows), "setting").items()
            if not any(row in best.values() for row in tried)
        ]
    header = ["Tokens a second", *map(_length, lengths)]
    note = "In brackets is the range of the timed steps, as a share of their mean."
    return [_markdown(header, lines), " ".join([note, *settings])]


def _policies(table: Record) -> list[str]:
    rows = table["rows"].values()
    replays = [replay for row in rows for replay in row.get("replays", [])]
    lacking = [f"{row['system']}: {row['status']}." for row in rows if row["status"] != MEASURED]
    return [replay_table.markdown(replays), " ".join(lacking)]


def _caption(table: Record) -> str:
    origin = table["origin"]
    host, rates = origin["host"], origin["rates"]
    up, down, both, memory = (
        f"{rates[f'{name}_bytes_per_second'] / 1e9:.0f}"
        for name in ("h2d", "d2h", "two_way", "memory")
    )
    used = {package for row in table["rows"].values() for package in row.get("packages", [])}
    versions = [
        f"{name} {version}"
        for name, version in origin["packages"].items()
        if name in {"torch", "transformers", *used}
    ]
    return (
        f"Commit {origin['commit']} on host {host['id']}: {host['gpu']}, {host['cores']} cores of "
        f"{host['cpu']}, {host['ram_gib']} GiB of RAM. Its link carries {up} GB/s up, {down} down "
        f"and {both} each way at once, and its RAM {memory}. With {', '.join(versions)}."
    )


def markdown(table: Record) -> str:
    body = {"steps": _steps, "lengths": _lengths, "policies": _policies}[table["kind"]](table)
    tiny = "**Tiny shapes stand in for this job, so the figures mean nothing.** "
    title = tiny * table["origin"]["tiny"] + f"{table['title']}:"
    return "\n\n".join(part for part in (title, *body, _caption(table)) if part)

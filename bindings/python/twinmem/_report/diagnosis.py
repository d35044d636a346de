"""Reads a replay: what bounds the step, where the model data lives, and what is worth changing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from twinmem._core import Trace, format_bytes
from twinmem._errors import OutOfMemoryError
from twinmem._traces import ReplayResult, Timeline

KINDS = {
    "weight": "Weights",
    "gradient": "Gradients",
    "optimizer_state": "Optimizer state",
    "other": "Other",
    "activation": "Activations",
}
COMPUTE = "compute"
TO_DEVICE = "the link to the device"

# A stall, or a gain, below this share of the step is not worth acting on.
NOTABLE = 0.05
# A full link of PCIe 3, the oldest in use, carries about 12 GB/s.
_SLOW_LINK = 10e9
_LOWER_LIMITS = (0.75, 0.5, 0.25)
_HIGHER_LIMIT = 1.25
# By this iteration, a loop that repeats itself has been traced and has kept to the trace.
_SETTLING_ITERATIONS = 4


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def bottleneck(result: ReplayResult) -> str:
    """Compute, or the direction of the link for which compute waits longer. It needs a timeline."""
    if result.timeline is None or result.stall_seconds <= NOTABLE * result.step_seconds:
        return COMPUTE
    fetched = {(span.id, span.end_seconds) for span in result.timeline.fetches}
    waits = sum(
        (span.end_seconds - span.start_seconds)
        * (1 if (span.id, span.end_seconds) in fetched else -1)
        for span in result.timeline.stalls
    )
    # A wait for room is a wait for a write-back, even where the other direction is the busier one.
    busy = [
        sum(span.end_seconds - span.start_seconds for span in spans)
        for spans in (result.timeline.fetches, result.timeline.write_backs)
    ]
    return "the link to the host" if waits < 0 and busy[1] > 1.05 * busy[0] else TO_DEVICE


def homes(trace: Trace, timeline: Timeline) -> dict[str, dict[str, int]]:
    """By kind, the model data that stays on the device, moves each step, or stays on the host."""
    moving = {span.id for span in timeline.fetches + timeline.write_backs}
    resident = {span.id for span in timeline.residency}
    table: dict[str, dict[str, int]] = {}
    for index, tensor in enumerate(trace.tensors):
        if tensor.bytes and tensor.kind != "activation":
            row = table.setdefault(tensor.kind.value, {"device": 0, "moving": 0, "host": 0})
            row["moving" if index in moving else "device" if index in resident else "host"] += (
                tensor.bytes
            )
    return {kind: table[kind] for kind in KINDS if kind in table}


def homes_text(table: Mapping[str, Mapping[str, int]]) -> str:
    rows: list[tuple[str, ...]] = [("", "on the device", "moves each step", "on the host")]
    rows += [
        (KINDS[kind], *(format_bytes(row[place]) for place in ("device", "moving", "host")))
        for kind, row in table.items()
    ]
    return "\n".join(
        f"{name:<16}" + "".join(f"{cell:>17}" for cell in cells) for name, *cells in rows
    )


def activation_figures(trace: Trace, result: ReplayResult) -> dict[str, float]:
    """What a step does with its activations. All are zero if it places none."""
    tensors = trace.tensors
    made = [tensors[use.id] for use in trace.uses if use.access == "create"]
    kept = [each for each in made if each.saves_seconds]
    saved = [each for each in made if each.kind == "activation" and not each.saves_seconds]
    return {
        "saved_bytes": sum(each.bytes for each in saved),
        "offloaded_bytes": result.d2h_bytes_by_kind["activation"],
        "kept_bytes": sum(each.bytes for each in kept),
        "kept_saves_seconds": sum(each.saves_seconds for each in kept),
    }


def activations_text(figures: Mapping[str, float]) -> str:
    """Empty if the step places no activation."""
    saved, offloaded, kept = (
        format_bytes(int(figures[f"{name}_bytes"])) for name in ("saved", "offloaded", "kept")
    )
    text = f"A step saves {saved} of activations for backward."
    if figures["kept_bytes"]:
        seconds = format_seconds(figures["kept_saves_seconds"])
        text += f" It also keeps {kept} of results, which spares {seconds} of recomputation."
    text += f" Of all that, {offloaded} goes to the host and back."
    return text if figures["saved_bytes"] or figures["kept_bytes"] else ""


def _checkpointing_advice(trace: Trace, result: ReplayResult) -> str | None:
    """Checkpointing adds one forward, which is about a third of the compute."""
    moved = result.h2d_bytes_by_kind["activation"] + result.d2h_bytes_by_kind["activation"]
    waits = result.stall_seconds * moved / max(result.move_volume, 1)
    forward = (result.step_seconds - result.stall_seconds) / 3
    if trace.recomputes or waits - forward <= NOTABLE * result.step_seconds:
        return None
    return (
        f"Turn on activation checkpointing: compute waits about {format_seconds(waits)} for "
        f"activations on the link, and computing them again would take {format_seconds(forward)}."
    )


def _updates_after_backward(trace: Trace) -> bool:
    """Whether the optimizer runs in one piece after backward, as a stock one does."""
    kinds = [tensor.kind.value for tensor in trace.tensors]
    uses = [(kinds[use.id], use.access) for use in trace.uses]
    state = [index for index, (kind, _) in enumerate(uses) if kind == "optimizer_state"]
    return bool(state) and ("gradient", "create") in uses[: state[0]]


def _only_infers(trace: Trace) -> bool:
    kinds = {each.kind for each in trace.passes}
    return "inference" in kinds and not kinds & {"training", "step"}


def measured_finding(
    history: Sequence[Mapping[str, Any]], result: ReplayResult, policy: str
) -> tuple[str, str] | None:
    """A bottleneck that the last iterations show and a replay cannot, with its advice."""
    recent = history[_SETTLING_ITERATIONS - 1 :][-_SETTLING_ITERATIONS:]
    if not recent:
        return None
    if not any(stats["steady"] or not stats["move_volume"] for stats in recent):
        return "an order of uses that changes", (
            "The model chooses a part of its path anew in each iteration, and that part is fetched "
            "only when it is needed. With more tokens in a batch, more experts are used each time."
            if policy == "auto"
            else 'Iterations do not repeat, so less is fetched ahead. Use the policy "auto", which '
            "allows for any number of passes in a step, or keep that number the same."
        )
    share = recent[-1]["cpu_share"]
    unseen = min(stats["stall_seconds"] for stats in recent) - result.stall_seconds
    if share and bottleneck(result) == COMPUTE and unseen > NOTABLE * result.step_seconds:
        return "the updates on the CPU", (
            f'The CPU has {share:.0%} of the updates. Leave cpu_share at "auto", and accumulate '
            "gradients over more batches: the updates run once a step, however long that is."
        )
    return None


def advise(
    trace: Trace,
    result: ReplayResult,
    policies: Mapping[str, ReplayResult],
    limit: tuple[str, int],
    at_limit: Callable[[int], ReplayResult],
) -> str:
    """The one change that is most worth making. `at_limit` replays `auto` under another limit."""
    name, size = limit
    step, auto = result.step_seconds, policies["auto"].step_seconds
    if auto < (1 - NOTABLE) * step:
        return f'Use the policy "auto": its predicted step is {format_seconds(auto)}.'
    if bottleneck(result) == COMPUTE:
        held = result.peak_model_bytes if name == "model_data_limit" else result.peak_device_bytes
        enough = None
        with contextlib.suppress(OutOfMemoryError):
            for lower in (int(share * min(size, held)) for share in _LOWER_LIMITS):
                if lower < 2 or at_limit(lower).step_seconds > (1 + NOTABLE) * step:
                    break
                enough = lower
        if enough is None:
            return "Nothing in the placement: copies hardly hold compute up."
        return (
            f"Spend the room on a larger batch or model: with a {name} of {format_bytes(enough)}, "
            f"the predicted step is still within {NOTABLE:.0%}."
        )
    if advice := _checkpointing_advice(trace, result):
        return advice
    state = (
        result.h2d_bytes_by_kind["optimizer_state"] + result.d2h_bytes_by_kind["optimizer_state"]
    )
    streams_state = 2 * state > result.move_volume
    if streams_state and _updates_after_backward(trace):
        return (
            "Use twinmem.optim.AdamW: it updates during the next forward, whose compute then "
            "hides the copies of its state."
        )
    if name == "memory_limit" and 2 * max(trace.non_model_bytes) > size:
        if _only_infers(trace):
            return (
                f"Activations and caches take {format_bytes(max(trace.non_model_bytes))} of the "
                "limit. Shorter inputs or a smaller batch leave more of it to the weights."
            )
        return (
            f"Activations take {format_bytes(max(trace.non_model_bytes))} of the limit. "
            + ("Use" if trace.recomputes else "Turn on activation checkpointing, or use")
            + " smaller batches and accumulate their gradients."
        )
    if 0 < trace.h2d_bytes_per_second < _SLOW_LINK:
        return (
            f"The link carried only {trace.h2d_bytes_per_second / 1e9:.1f} GB/s. Run `twinmem "
            "doctor` to find out why."
        )
    higher = min(int(_HIGHER_LIMIT * size), trace.device_bytes or 2**60)
    if higher > size and (faster := at_limit(higher).step_seconds) < (1 - NOTABLE) * step:
        return (
            f"Raise {name} to {format_bytes(higher)} if you can: the predicted step is then "
            f"{format_seconds(faster)}."
        )
    if streams_state:
        return (
            "Accumulate gradients over more batches: the optimizer's state moves once a step, "
            "however many tokens that has."
        )
    if not _only_infers(trace) and sum(each.kind == "inference" for each in trace.passes) > 2:
        return (
            "Generate or evaluate in larger batches: the weights move once for each forward "
            "between two steps, however small that is."
        )
    return "Use more tokens in a batch: the weights move once a pass, and more compute hides that."

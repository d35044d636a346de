"""What `plan` predicts, and its text."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from twinmem._core import Trace, format_bytes
from twinmem._report.diagnosis import format_seconds, homes_text


def _flags(options: Mapping[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        dashed = f"--{name.replace('_', '-')}"
        return (
            dashed
            if value is True
            else f"without {dashed}"
            if value is None
            else f"{dashed} {value}"
        )

    return " ".join(flag(name, value) for name, value in options.items())


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` predicts. If the device is too small, the step's figures are None.

    The host's figures are for all GPUs together, and the others are for each.
    """

    model: str
    parameters: int
    tokens: int
    sequence: int
    micro_batches: int
    memory_limit: int
    host_limit: int | None
    fits: bool
    least_device_bytes: int
    least_host_bytes: int
    non_model_bytes: int
    cpu_share: float | None = None
    homes: dict[str, dict[str, int]] | None = None
    h2d_bytes: int | None = None
    d2h_bytes: int | None = None
    move_volume: int | None = None
    peak_device_bytes: int | None = None
    stall_seconds: float | None = None
    step_seconds: float | None = None
    bottleneck: str | None = None
    trace: Trace | None = dataclasses.field(default=None, repr=False, compare=False)
    fused_loss: bool = False
    #: The longest that one sequence, as the only one of its micro-batch, can be within the limits.
    longest_sequence: int = 0
    #: The fp32 logits of one micro-batch, or zero with a fused loss.
    logits_bytes: int = 0
    #: The activations that go to the host in a step, and the results that are kept in one.
    offloaded_bytes: int | None = None
    kept_bytes: int | None = None
    optimizer: str = "adamw"
    #: The most pinned memory in the course of a run, and the same with the processes' own memory.
    peak_host_bytes: int | None = None
    peak_ram_bytes: int | None = None
    liger: bool = False
    lora: int | None = None
    quantization: str | None = None
    trained_parameters: int = 0
    gpu: str = ""
    gpus: int = 1
    #: With a disk below a host that is too small: the room there, and the traffic of a step.
    least_disk_bytes: int = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    #: What the plan takes for granted, each as a sentence.
    assumptions: list[str] = dataclasses.field(default_factory=list)
    _find_remedies: Callable[[], list[dict[str, Any]]] = dataclasses.field(
        default=list, repr=False, compare=False
    )
    #: The assumption that the text puts beside the verdict.
    _caveat: str = dataclasses.field(default="", repr=False, compare=False)

    @functools.cached_property
    def remedies(self) -> list[dict[str, Any]]:
        """What would make it fit: each `change` in words, and as `options` for `plan`.

        Each is planned in turn, so the first read takes a while.
        """
        return [] if self.fits else self._find_remedies()

    def to_dict(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.compare]
        return {name: getattr(self, name) for name in (*names, "remedies")}

    def _heading(self) -> str:
        step = f"{self.tokens:,} tokens in sequences of {self.sequence:,}"
        if self.micro_batches > 1:
            step = f"{self.micro_batches} micro-batches of {step}"
        if self.gpus > 1:
            step += f" on each of {self.gpus} GPUs"
        return f"{self.model}: {self.parameters:,} parameters, {step}"

    def _verdict(self) -> str:
        device = format_bytes(self.memory_limit)
        if self.fits:
            return f"It fits in {device}."
        if self.step_seconds is not None:
            return (
                f"It does not fit: the host limit is {format_bytes(self.host_limit or 0)}, and it "
                f"needs {format_bytes(self.least_host_bytes)}."
            )
        verdict = f"It does not fit in {device}: it needs {format_bytes(self.least_device_bytes)}."
        # The loss holds the logits in fp32, and then as much again for their gradient.
        if 4 * self.logits_bytes > self.least_device_bytes:
            verdict += (
                f" The logits alone take {format_bytes(self.logits_bytes)}, and the loss needs "
                "several copies."
            )
        return verdict

    def _figures(self) -> dict[str, str]:
        longest = self.longest_sequence
        figures = {
            "Least device memory": format_bytes(self.least_device_bytes),
            "Least host memory": format_bytes(self.least_host_bytes),
            "Activations": f"{format_bytes(self.non_model_bytes)} at their peak",
            "Longest sequence": f"about {longest:,} tokens"
            if longest
            else "none within the limits",
        }
        if self.step_seconds is None:
            return figures
        stall, tokens = self.stall_seconds or 0, self.tokens * self.micro_batches * self.gpus
        if self.disk_read_bytes:
            daily = int(self.disk_written_bytes * 24 * 3600 / self.step_seconds)
            figures["Disk"] = (
                f"holds {format_bytes(self.least_disk_bytes)}; a step reads "
                f"{format_bytes(self.disk_read_bytes)} and writes "
                f"{format_bytes(self.disk_written_bytes)} ({format_bytes(daily)} a day)"
            )
        return figures | {
            "Peak device memory": format_bytes(self.peak_device_bytes or 0),
            "Peak RAM": f"{format_bytes(self.peak_ram_bytes or 0)}, of which "
            f"{format_bytes(self.peak_host_bytes or 0)} is pinned",
            "Moved each step": f"{format_bytes(self.h2d_bytes or 0)} to the device, "
            f"{format_bytes(self.d2h_bytes or 0)} to the host",
            "Activations moved": f"{format_bytes(self.offloaded_bytes or 0)} each way",
            "Results kept": format_bytes(self.kept_bytes or 0),
            "Step": f"{format_seconds(self.step_seconds)} "
            f"({format_seconds(self.step_seconds - stall)} of compute, "
            f"{format_seconds(stall)} of stalls), {tokens / self.step_seconds:,.0f} tokens/s",
            "Updates on the CPU": f"{self.cpu_share:.0%}",
            "Bound by": str(self.bottleneck),
        }

    def __str__(self) -> str:
        parts = [f"{self._heading()}\n{self._verdict()} {self._caveat}".rstrip()]
        if self.remedies:
            rows = [f"  {each['change']}: {_flags(each['options'])}" for each in self.remedies]
            parts.append("\n".join(["It would fit with any one of these:", *rows]))
        parts.append("\n".join(f"{name:<21}{text}" for name, text in self._figures().items()))
        if self.homes is not None:
            parts.append(homes_text(self.homes))
        others = [each for each in self.assumptions if each != self._caveat]
        return "\n\n".join([*parts, "\n".join(others)]).rstrip()

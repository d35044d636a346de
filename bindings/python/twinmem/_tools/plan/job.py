"""The question that `plan` is asked, checked and with its defaults filled in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

from twinmem import _core
from twinmem._checkpoint.filling import checked_path
from twinmem._core import format_bytes
from twinmem._errors import InvalidArgumentError
from twinmem._tools.plan.cards import DEFAULT_CARD, Card, card_named
from twinmem._tools.plan.disk import USUAL_BYTES_PER_SECOND, Disk, measured_disk
from twinmem._tools.plan.dry_run import Gpu
from twinmem._tools.plan.host_copies import PROCESS_BYTES
from twinmem._tools.plan.quantization import Quantization, quantization_of
from twinmem._tools.plan.subject import Subject
from twinmem._tools.rules import rule_of
from twinmem._traces import PathLike, Size

USUAL_LORA_RANK = 16
MOST_MICRO_BATCHES = 1024
#: The parameters that 16 cores update in a second while the link is busy. The kernel for 8-bit
#: state is a third faster, since it moves fewer bytes.
_CPU_RATES = {"adamw": 3.5e9, "adamw8bit": 4.6e9}
_MOST_COUNTS = {
    "tokens": 2**30,
    "sequence": 2**30,
    "micro_batches": MOST_MICRO_BATCHES,
    "lora": 4096,
    "gpus": 64,
}
_RATES = (
    "bytes_per_second",
    "tflops",
    "memory_bytes_per_second",
    "cpu_elements_per_second",
    "disk_bytes_per_second",
)


def _bytes(size: Size, name: str) -> int:
    parsed = _core.size_bytes(size, name, None)
    if parsed is None:
        raise InvalidArgumentError(f"{name} must be a size such as 24GiB here, not a fraction")
    return parsed


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `plan`, as they were given."""

    memory_limit: Size | None
    tokens: int | None
    sequence: int | None
    micro_batches: int
    checkpointing: bool
    fused_loss: bool
    liger: bool
    optimizer: str
    lora: int | None
    lora_targets: Sequence[str] | None
    quantization: str | None
    gpu: str | None
    gpus: int
    host_limit: Size | None
    built_on_gpu: bool
    cpu_share: float | Literal["auto"]
    bytes_per_second: float | None
    tflops: float | None
    memory_bytes_per_second: float | None
    cpu_elements_per_second: float | None
    disk: PathLike | None
    disk_limit: Size | None
    disk_bytes_per_second: float | None

    def __post_init__(self) -> None:
        for name, most in _MOST_COUNTS.items():
            count = getattr(self, name)
            if count is None and name in ("tokens", "sequence", "lora"):
                continue
            if not isinstance(count, int) or isinstance(count, bool) or not 1 <= count <= most:
                raise InvalidArgumentError(
                    f"{name} must be a whole number from 1 to {most:,}, not {count!r}"
                )
        for name in _RATES:
            rate = getattr(self, name)
            if rate is not None and not 0 < rate < math.inf:
                raise InvalidArgumentError(f"{name} must be above zero, not {rate!r}")
        share = self.cpu_share
        if share != "auto" and not (isinstance(share, (int, float)) and 0 <= share <= 1):
            raise InvalidArgumentError(f'cpu_share is in [0, 1] or "auto", not {share!r}')
        if isinstance(self.lora_targets, str):
            raise InvalidArgumentError('lora_targets is a list of names, such as ["q_proj"]')
        rule_of(self.optimizer)

    def card(self) -> Card:
        card = card_named(self.gpu or DEFAULT_CARD)
        link = self.bytes_per_second or card.link_bytes_per_second
        has_own_peer_link = card.peer_bytes_per_second != card.link_bytes_per_second
        return dataclasses.replace(
            card,
            flops_per_second=self.tflops * 1e12 if self.tflops else card.flops_per_second,
            memory_bytes_per_second=self.memory_bytes_per_second or card.memory_bytes_per_second,
            link_bytes_per_second=link,
            peer_bytes_per_second=card.peer_bytes_per_second if has_own_peer_link else link,
        )

    def device_bytes(self) -> int:
        card = self.card()
        if self.memory_limit is None:
            return card.usable_bytes
        limit = _bytes(self.memory_limit, "memory_limit")
        if self.gpu is not None and limit > card.usable_bytes:
            raise InvalidArgumentError(
                f"memory_limit is {format_bytes(limit)}, but the {card.name} has only "
                f"{format_bytes(card.usable_bytes)} beside the CUDA context. Leave the limit out"
            )
        return limit

    def host_bytes(self, free_ram_bytes: int) -> int | None:
        """What all ranks together may pin."""
        if self.host_limit == "auto":
            return max(free_ram_bytes - self.gpus * PROCESS_BYTES, 0)
        return None if self.host_limit is None else _bytes(self.host_limit, "host_limit")

    def disk_below(self) -> Disk | None:
        rooms = [] if self.disk_limit is None else [_bytes(self.disk_limit, "disk_limit")]
        rate = USUAL_BYTES_PER_SECOND
        if self.disk is not None:
            measured = measured_disk(checked_path(self.disk))
            rooms, rate = [*rooms, measured.room_bytes], measured.bytes_per_second
        return Disk(min(rooms), self.disk_bytes_per_second or rate) if rooms else None

    def cpu_rate(self) -> float:
        return self.cpu_elements_per_second or _CPU_RATES[self.optimizer]


@dataclasses.dataclass(frozen=True)
class Pass:
    """All that bears on a dry run."""

    tokens: int
    sequence: int
    checkpointing: bool
    fused_loss: bool
    liger: bool
    lora: int | None
    lora_targets: tuple[str, ...]
    quantization: Quantization | None
    gpu: Gpu


def _sequence_for(tokens: int, sequence: int | None, subject: Subject) -> int:
    if sequence is None:
        most = min(tokens, subject.usual_sequence)
        fitting = [length for length in range(most, most // 2, -1) if tokens % length == 0]
        sequence = fitting[0] if fitting else most
    if tokens % sequence:
        raise InvalidArgumentError(
            f"{tokens} tokens are no whole number of sequences of {sequence}. Give the sequence "
            "length"
        )
    return sequence


def pass_of(subject: Subject, options: Options) -> Pass:
    quantization = quantization_of(subject.fields, options.quantization)
    if quantization and options.gpus > 1:
        raise InvalidArgumentError("sharding quantised weights cannot be planned. Plan one GPU")
    if (options.fused_loss or options.liger) and not subject.is_language_model:
        raise InvalidArgumentError("a fused loss and Liger's kernels are for language models")
    card = options.card()
    tokens = options.tokens or options.sequence or subject.usual_sequence
    # Quantised weights cannot train, so such a model has adapters.
    adapted = quantization or options.lora_targets
    return Pass(
        tokens,
        _sequence_for(tokens, options.sequence, subject),
        options.checkpointing,
        options.fused_loss or options.liger,
        options.liger,
        options.lora or (USUAL_LORA_RANK if adapted else None),
        tuple(options.lora_targets or ()),
        quantization,
        Gpu(card.flops_per_second, card.memory_bytes_per_second),
    )

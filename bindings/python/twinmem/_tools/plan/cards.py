"""The GPUs that `plan` knows by name."""

from __future__ import annotations

import dataclasses

from twinmem._errors import InvalidArgumentError

_GIB = 1 << 30
#: The CUDA context lies outside PyTorch's allocator.
_CONTEXT_BYTES = _GIB


@dataclasses.dataclass(frozen=True)
class Card:
    """Its rates are those that it reaches in practice."""

    name: str
    memory_bytes: int
    #: In a large bf16 matrix product.
    flops_per_second: float
    memory_bytes_per_second: float
    #: To and from the host, each way with both busy.
    link_bytes_per_second: float
    #: What it sends to other cards in a collective.
    peer_bytes_per_second: float

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes - _CONTEXT_BYTES


def _card(
    name: str, gib: float, tflops: float, memory_gb: float, pcie: int, nvlink_gb: float = 0
) -> Card:
    """From the nominal rates. Each card is taken to reach the same part of them as an H100."""
    link = 45e9 / 2 ** (5 - pcie)
    peer = 45e9 * nvlink_gb / 64 or link
    return Card(
        name, int(gib * _GIB), 750e12 * (tflops / 989), 3e12 * (memory_gb / 3350), link, peer
    )


#: In rising order of memory.
CARDS = {
    "l4": _card("L4", 22, 121, 300, 4),
    "rtx3090": _card("RTX 3090", 23.5, 71, 936, 4),
    "rtx4090": _card("RTX 4090", 23.5, 165, 1008, 4),
    "rtx5090": _card("RTX 5090", 31.25, 210, 1792, 5),
    "a100-40gb": _card("A100 40GB", 39.25, 312, 1555, 4, 300),
    "l40s": _card("L40S", 44.25, 362, 864, 4),
    "a100": _card("A100 80GB", 79, 312, 2039, 4, 300),
    "h100": _card("H100", 79, 989, 3350, 5, 450),
    "h200": _card("H200", 139.5, 989, 4800, 5, 450),
}
DEFAULT_CARD = "h100"


def card_named(name: str) -> Card:
    """Case, spaces and hyphens do not matter, so "RTX 4090" is a name too."""

    def bare(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for key, card in CARDS.items():
        if bare(str(name)) in (bare(key), bare(card.name), bare(key.removeprefix("rtx"))):
            return card
    raise InvalidArgumentError(
        f"gpu is one of {', '.join(CARDS)}, not {name!r}. For another card, give its memory limit "
        "and its rates"
    )

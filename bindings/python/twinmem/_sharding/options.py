"""The options of sharding."""

from __future__ import annotations

import dataclasses

from twinmem._traces import Size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding:
    """Options for `manage(..., process_group=...)`. All ranks must give the same `chunk_size`.

    Attributes:
        keep_gathered: Keep weights whole from their first use until the step, as ZeRO-2 does.
        chunk_size: How much is gathered or reduced at once: a size, or a fraction of the weights.
            By default, the size that wastes least.
    """

    keep_gathered: bool = False
    chunk_size: Size | None = None

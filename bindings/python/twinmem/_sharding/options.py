"""The options of sharding."""

from __future__ import annotations

import dataclasses

from twinmem._traces import Size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding:
    """Options for `manage(..., process_group=...)`. Only the first may differ by rank.

    Attributes:
        keep_gathered: Keep weights whole from their first use until the step, as ZeRO-2 does.
        chunk_size: How much is gathered or reduced at once: a size, or a fraction of the weights.
            By default, the size that wastes least.
        whole_blocks: Share each weight out in whole blocks, which `AdamW8bit` needs for its 8-bit
            state. It is on anyway if `manage` is given that optimizer.
        same_path: All ranks run the same modules in the same order, so they need not agree on each
            collective. If one does not, all raise `StateError`.
    """

    keep_gathered: bool = False
    chunk_size: Size | None = None
    whole_blocks: bool = False
    same_path: bool = False

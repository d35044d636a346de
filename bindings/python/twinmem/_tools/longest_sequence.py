"""Finds the longest single sequence that fits, from one more dry run."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from twinmem import _core
from twinmem._tools.hub_models import dry_run
from twinmem._tools.planned_step import Workload, needs

#: The answer is a multiple of this, unless it is less.
_GRAIN = 1024
_MOST_TOKENS = 2**26


def _most_positions(config: Any) -> int:
    """A model with a table of positions cannot pass its end. One with rotary positions can."""
    text = config.get_text_config()
    rotary = any("rope" in key or "rotary" in key for key in text.to_dict())
    return (not rotary and getattr(text, "max_position_embeddings", None)) or _MOST_TOKENS


def longest_sequence(
    model: Any, work: Workload, tokens: int, fused_loss: bool, limit: int, host_limit: int | None
) -> int:
    """`work` is the dry run of `tokens`. Memory grows in a line with the tokens, but for what does
    not depend on them. So the second run is made near the answer."""
    room, most = limit - _core.first_slack_bytes(limit), _most_positions(model.config)
    known = needs(work)
    guess = min(math.ceil(tokens * room / known.device_bytes * 1.25), most)
    if tokens // 2 < guess < 2 * tokens:
        guess = 2 * tokens if 2 * tokens <= most else max(min(tokens // 2, most), 1)
    stretches = dry_run(model, 1, guess, fused_loss, work.gpu)
    other = needs(dataclasses.replace(work, stretches=stretches))

    def tokens_within(allowed: int, first: int, second: int) -> float:
        slope = (second - first) / (guess - tokens) if guess != tokens else 0
        if slope <= 0:
            return most if first <= allowed else 0
        return tokens + (allowed - first) / slope

    longest = min(most, tokens_within(room, known.device_bytes, other.device_bytes))
    if host_limit is not None:
        in_all = tokens_within(room + host_limit, known.total_bytes, other.total_bytes)
        longest = min(longest, in_all)
    return max(int(longest) // _GRAIN * _GRAIN if longest >= _GRAIN else int(longest), 0)

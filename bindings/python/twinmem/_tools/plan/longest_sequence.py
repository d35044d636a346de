"""Finds the longest single sequence that fits, from one more dry run."""

from __future__ import annotations

import math
from typing import NamedTuple

from twinmem import _core
from twinmem._tools.plan.dry_run import TooManyOpsError
from twinmem._tools.plan.trial import Trial

#: The answer is a multiple of this, unless it is less.
_GRAIN = 1024


class Longest(NamedTuple):
    tokens: int
    #: What a reader of the plan should know about that figure.
    notes: tuple[str, ...]


def longest_sequence(trial: Trial) -> Longest:
    """Memory grows in a line with the tokens, but for what does not depend on them. So the second
    run is made near the answer."""
    subject, tokens, known = trial.subject, trial.each_pass.tokens, trial.needs
    room, most = trial.limit - _core.first_slack_bytes(trial.limit), subject.most_positions
    guess = min(math.ceil(tokens * room / known.device_bytes * 1.25), most)
    if tokens // 2 < guess < 2 * tokens:
        guess = 2 * tokens if 2 * tokens <= most else max(min(tokens // 2, most), 1)
    guess = subject.length_within(guess)
    notes: tuple[str, ...] = ()
    probe = trial.changed(tokens=guess, sequence=guess)
    probe.gives_up = True
    try:
        other = probe.needs
    except TooManyOpsError:
        # A shorter sequence than the planned one can be run, but says little about longer ones.
        most = min(most, trial.each_pass.sequence)
        notes = (f"Long sequences run too many ops to plan, so none above {most:,} was checked.",)
        guess = subject.length_within(max(most // 2, 1))
        other = trial.changed(tokens=guess, sequence=guess).needs

    def tokens_within(allowed: int, first: int, second: int) -> float:
        slope = (second - first) / (guess - tokens) if guess != tokens else 0
        if slope <= 0:
            return most if first <= allowed else 0
        return tokens + (allowed - first) / slope

    longest = min(most, tokens_within(room, known.device_bytes, other.device_bytes))
    if trial.host_limit is not None:
        in_all = room + trial.host_limit // trial.options.gpus
        longest = min(longest, tokens_within(in_all, known.total_bytes, other.total_bytes))
    whole = int(longest) // _GRAIN * _GRAIN if longest >= _GRAIN else int(longest)
    return Longest(max(whole, 0), notes)

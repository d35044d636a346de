"""Finds the changes that would turn a no into a yes. Each one is planned before it is offered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from twinmem._errors import Error
from twinmem._tools.plan.cards import CARDS
from twinmem._tools.plan.job import MOST_MICRO_BATCHES, USUAL_LORA_RANK
from twinmem._tools.plan.longest_sequence import longest_sequence
from twinmem._tools.plan.trial import Trial

_MORE_GPUS = (2, 4, 8)
_LEAST_SEQUENCE = 128


@dataclasses.dataclass(frozen=True)
class _Change:
    words: tuple[str, ...] = ()
    #: Arguments of `plan`.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __add__(self, other: _Change) -> _Change:
        return _Change(self.words + other.words, self.options | other.options)


def _change(words: str, **options: Any) -> _Change:
    return _Change((words,), options)


def _size_above(size: int) -> str:
    unit, shift = ("GiB", 30) if size > 2 << 30 else ("MiB", 20)
    return f"{(size >> shift) + 1}{unit}"


def _helps(trial: Trial, change: _Change, device_only: bool = False) -> bool:
    """A change that the model cannot take, or that cannot be planned, is not offered."""
    try:
        changed = trial.changed(**change.options)
        return changed.fits_device if device_only else changed.fits
    except Error:
        return False


def _fewer_activations(trial: Trial) -> Iterator[_Change]:
    """These leave the result of training as it is, but for rounding."""
    one = trial.each_pass
    if not one.checkpointing:
        yield _change("activation checkpointing", checkpointing=True)
    passes = trial.options.micro_batches * one.tokens // one.sequence
    if one.tokens > one.sequence and passes <= MOST_MICRO_BATCHES:
        shape = {"tokens": one.sequence, "sequence": one.sequence, "micro_batches": passes}
        yield _change("smaller micro-batches", **shape)
    if trial.observed.vocabulary and not one.fused_loss:
        yield _change("a fused loss", fused_loss=True)
    if trial.subject.is_language_model and not one.liger:
        yield _change("Liger's kernels", liger=True)


def _less_model_data(trial: Trial) -> Iterator[list[_Change]]:
    """Of each list, only the first that suffices is worth offering."""
    one, gpus = trial.each_pass, trial.options.gpus
    if trial.options.optimizer == "adamw" and not one.lora:
        yield [_change("8-bit state", optimizer="adamw8bit")]
    adapters = [] if one.lora else [_change("LoRA", lora=USUAL_LORA_RANK)]
    if gpus == 1 and not (one.quantization and one.quantization.bits <= 4):
        rank = one.lora or USUAL_LORA_RANK
        adapters.append(_change("LoRA on 4-bit weights", lora=rank, quantization="nf4"))
    yield adapters
    if not one.quantization:
        yield [_change(f"{more} GPUs", gpus=more) for more in _MORE_GPUS if more > gpus]


def _shorter(trial: Trial) -> Iterator[_Change]:
    length = trial.subject.length_within(longest_sequence(trial).tokens)
    if _LEAST_SEQUENCE <= length < trial.each_pass.sequence:
        yield _change("shorter sequences", tokens=length, sequence=length)


def _a_disk(trial: Trial) -> Iterator[_Change]:
    if trial.fits_device and trial.disk_traffic is not None:
        room = _size_above(trial.disk_traffic.room_bytes)
        yield _change("a larger disk" if trial.disk else "a disk below the RAM", disk_limit=room)


def _more_memory(trial: Trial) -> _Change:
    change = _Change()
    if not trial.fits_device:
        change = _change("more device memory", memory_limit=_size_above(trial.least_device_bytes))
        needed = trial.changed(gpu=None, **change.options).limit
        if trial.options.gpu is not None and needed > trial.card.usable_bytes:
            larger = (name for name, card in CARDS.items() if card.usable_bytes >= needed)
            change.options["gpu"] = next(larger, None)
    larger_trial = trial.changed(**change.options) if change.options else trial
    if not larger_trial.fits:
        change += _change("more RAM", host_limit=_size_above(larger_trial.least_host_bytes))
    return change


def _ways_onto_device(trial: Trial) -> list[_Change]:
    """Single changes after which the device suffices, or else the fewest that do it together."""
    suffices = functools.partial(_helps, trial, device_only=True)
    changes, ways = list(_fewer_activations(trial)), list[_Change]()
    for change in changes:
        has_fused_loss = any("fused_loss" in way.options for way in ways)
        if not ("liger" in change.options and has_fused_loss) and suffices(change):
            ways.append(change)
    if ways:
        return ways
    together = [each for each in changes if "fused_loss" not in each.options]
    together += [
        each for group in _less_model_data(trial) for each in group if "lora" in each.options
    ][-1:]
    if not suffices(sum(together, _Change())):
        return []
    for change in reversed(list(together)):
        others = [each for each in together if each is not change]
        together = others if suffices(sum(others, _Change())) else together
    return [sum(together, _Change())]


def remedies(trial: Trial) -> list[dict[str, Any]]:
    fits = functools.partial(_helps, trial)
    ways = [_Change()] if trial.fits_device else _ways_onto_device(trial)
    found = [way for way in ways if way.options and fits(way)]
    if ways and not found:
        # The host is too small as well.
        start = trial.changed(**ways[0].options) if ways[0].options else trial
        groups = list(_less_model_data(start))
        missing_bytes = start.least_host_bytes - (start.host_limit or 0)
        if start.needs.non_model_bytes * trial.options.gpus > missing_bytes:
            groups.insert(0, list(_fewer_activations(start)))
        for group in groups:
            first = next(filter(fits, (ways[0] + change for change in group)), None)
            found += [first] if first else []
    found += [*filter(fits, _shorter(trial)), *filter(fits, _a_disk(trial)), _more_memory(trial)]
    return [{"change": " and ".join(each.words), "options": each.options} for each in found]

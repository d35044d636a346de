"""Lets code that copies whole storages with no op, as `torch.save` does, reach those on a disk."""

from __future__ import annotations

from twinmem import _core
from twinmem._torch import patches

_patches: patches.SharedPatches[object] = patches.SharedPatches(
    lambda: patches.around_storage_copies(_core.check_spilled, _core.copy_spilled)
)
join, leave = _patches.join, _patches.leave

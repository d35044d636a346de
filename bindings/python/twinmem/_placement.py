"""What a policy is written with."""

from twinmem._core import NEVER, PlacementPolicy

__all__ = ["NEVER", "PlacementPolicy"]

"""Sharded training."""

__all__: list[str] = []

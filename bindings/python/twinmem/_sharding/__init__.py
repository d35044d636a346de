"""Sharded training over `torch.distributed`."""

# A pickled `Sharding` may name this module.
from twinmem._sharding.options import Sharding as Sharding

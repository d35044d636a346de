"""How optimizers join a runtime, and the base of twinmem's own."""

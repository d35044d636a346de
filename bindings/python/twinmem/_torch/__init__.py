"""All that twinmem's Python uses of PyTorch's private names, and all that it patches."""

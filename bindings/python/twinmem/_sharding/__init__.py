"""Sharded training over `torch.distributed`."""

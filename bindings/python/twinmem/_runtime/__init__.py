"""The runtime, and the hooks that it puts on a model."""

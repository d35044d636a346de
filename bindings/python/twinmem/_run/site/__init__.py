"""The folder that `twinmem run` puts on the PYTHONPATH of the processes that a script starts."""

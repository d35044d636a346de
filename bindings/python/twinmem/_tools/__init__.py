"""The commands, `plan` and the parameter tracer."""

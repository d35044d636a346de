"""Runs the training loops of other libraries under a runtime."""

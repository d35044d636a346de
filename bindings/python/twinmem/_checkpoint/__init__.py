"""What goes into a checkpoint, and how files fill a model."""

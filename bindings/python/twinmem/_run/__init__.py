"""`twinmem run`, which manages the Trainers of a script that does not know twinmem."""

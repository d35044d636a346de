"""Whether a model will fit and how fast it will train, from its config alone."""

from twinmem._tools.plan.answer import Plan
from twinmem._tools.plan.predicting import plan

__all__ = ["Plan", "plan"]

"""Optimizer factories, and learning-rate schedules that are pure functions of the step."""

from colo.optim.optimizers import SGD, AdamW, Constant, Cosine, Linear, Schedule

__all__ = ["SGD", "AdamW", "Constant", "Cosine", "Linear", "Schedule"]

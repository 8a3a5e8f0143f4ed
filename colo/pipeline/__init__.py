"""Run a step: split its batch into micro-batches, and take those forward and backward through this rank's stages.

Every step runs here. Gradient accumulation is a pipeline of one stage. Start with `runner`, which follows a `timetable`
that one of the `schedules` gives, and talks to neighbouring stages by `transport`. `objective` computes the loss and
counts each row's targets, `micro_batches` divides the rows, and `batches` handles nested batches.
"""

from colo.pipeline.schedules import GPipe, Interleaved, OneFOneB, ZeroBubble

__all__ = ["GPipe", "Interleaved", "OneFOneB", "ZeroBubble"]

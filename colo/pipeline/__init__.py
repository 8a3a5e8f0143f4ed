"""Micro-batches and pipeline schedules. `colo.pipeline.batches` handles nested batches."""

from colo.pipeline.schedules import GPipe, Interleaved, OneFOneB, ZeroBubble

__all__ = ["GPipe", "Interleaved", "OneFOneB", "ZeroBubble"]

"""Evaluate, generate from or export the average of the weights that `Setup.ema` keeps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from colo.engine.engine import Engine


@contextmanager
def averaged(engine: Engine) -> Iterator[None]:
    """Within this, the engine's weights are their average. Afterwards they are the training weights again, bit for bit.

    Every rank must enter it. It does nothing without `ema`, or inside another of its kind.
    """
    average = engine.internals.updater.average
    if average is None or average.is_swapped_in:
        yield
        return
    _swap(engine)
    try:
        yield
    finally:
        _swap(engine)


def _swap(engine: Engine) -> None:
    internals = engine.internals
    assert internals.updater.average is not None
    internals.sharded.take_changes()
    internals.updater.average.swap()

"""Divide a global batch's rows between data ranks and micro-batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from colo.pipeline import batches


class GlobalBatch(ABC):
    """A step's rows over all ranks. The engine takes only those that this rank computes on."""

    counts: np.ndarray  # each row's number of targets
    row_dims: list[int | None]  # of each tensor, or None where all rows share it

    @abstractmethod
    def take(self, rows: range) -> Any:
        """These rows, as a batch."""

    @abstractmethod
    def outline(self, rows: int) -> Any:
        """A batch with the structure and shapes that so many rows have. Its values mean nothing."""


class WholeBatch(GlobalBatch):
    """One that the caller has built in full."""

    def __init__(self, batch: Any, counts: np.ndarray, dims: Mapping[str, int | None] | None) -> None:
        self.batch, self.dims, self.counts = batch, dims, counts
        leaves = zip(batches.flatten(batch)[0], batches.batch_dims(batch, dims), strict=True)
        self.row_dims = [dim for leaf, dim in leaves if isinstance(leaf, Tensor)]

    def take(self, rows: range) -> Any:
        return batches.take_rows(self.batch, rows.start, rows.stop, self.dims)

    def outline(self, rows: int) -> Any:
        return self.take(range(rows))


class MicroBatch(NamedTuple):
    rows: range
    share: float  # of the global batch's targets; 0 for a filler


class BatchSplit(NamedTuple):
    mine: list[MicroBatch]
    sizes: list[int]  # each number of rows that some rank has in a micro-batch


def micro_batch_bounds(rows: int, data_ranks: int, micro_batches: int) -> np.ndarray:
    """[data ranks, micro-batches + 1]: where each rank's micro-batches start, and where its last one ends."""
    by_rank = _even_bounds(np.array(rows), data_ranks)
    return by_rank[:-1, None] + _even_bounds(np.diff(by_rank), micro_batches)


def split_batch(counts: np.ndarray, data_ranks: int, rank: int, micro_batches: int, exact_count: bool) -> BatchSplit:
    """Rows need not divide. Unless the count must be exact, there are no more micro-batches than a rank has rows."""
    rows = len(counts)
    if not exact_count:
        micro_batches = min(micro_batches, -(-rows // data_ranks))
    bounds = micro_batch_bounds(rows, data_ranks, micro_batches)
    targets_before = np.concatenate([[0], counts.cumsum()])
    shares = np.diff(targets_before[bounds]) / targets_before[-1]

    # A mean over no targets is NaN. Ranks must still keep in step, so they run real rows at weight zero:
    # two, since batch norm refuses one.
    first = max(0, min(int(np.flatnonzero(counts)[0]), rows - 2))
    filler = range(first, min(first + 2, rows))
    mine = []
    for start, stop, share in zip(bounds[rank, :-1], bounds[rank, 1:], shares[rank], strict=True):
        mine.append(MicroBatch(range(start, stop) if share else filler, float(share)))
    sizes = np.unique(np.where(shares != 0, np.diff(bounds), len(filler)))
    return BatchSplit(mine, sizes[::-1].tolist())


def _even_bounds(lengths: np.ndarray, parts: int) -> np.ndarray:
    """[..., parts + 1]: where each length is cut into runs that differ by at most one, longer ones first."""
    cuts = np.arange(parts + 1)
    each, extra = np.divmod(lengths[..., None], parts)
    return cuts * each + np.minimum(cuts, extra)

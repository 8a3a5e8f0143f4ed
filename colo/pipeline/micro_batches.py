"""Divide a global batch's rows between data ranks and micro-batches."""

from __future__ import annotations

import math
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
    """A global batch that the caller has built in full."""

    def __init__(self, batch: Any, counts: np.ndarray, dims: Mapping[str, int | None] | None) -> None:
        self.batch = batch
        self.counts = counts
        self.dims = dims
        leaves, _, _ = batches.flatten(batch)
        self.row_dims = []
        for leaf, dim in zip(leaves, batches.batch_dims(batch, dims), strict=True):
            if isinstance(leaf, Tensor):
                self.row_dims.append(dim)

    def take(self, rows: range) -> Any:
        return batches.take_rows(self.batch, rows.start, rows.stop, self.dims)

    def outline(self, rows: int) -> Any:
        return self.take(range(rows))


class MicroBatch(NamedTuple):
    rows: range  # of the global batch
    share: float  # of the global batch's targets; 0 for a filler


class BatchSplit(NamedTuple):
    """How one global batch is divided, as one rank needs to know it."""

    mine: list[MicroBatch]
    sizes: list[int]  # each number of rows that some rank has in a micro-batch, largest first


def micro_batch_bounds(rows: int, data_ranks: int, micro_batches: int) -> np.ndarray:
    """[data ranks, micro-batches + 1]: where each rank's micro-batches start, and where its last one ends."""
    rank_bounds = _even_bounds(np.array(rows), data_ranks)  # [data ranks + 1]
    rows_by_rank = np.diff(rank_bounds)
    return rank_bounds[:-1, None] + _even_bounds(rows_by_rank, micro_batches)


def split_batch(counts: np.ndarray, data_ranks: int, rank: int, micro_batches: int, exact_count: bool) -> BatchSplit:
    """Give each data rank a run of rows, and cut that into micro-batches. ``counts`` [rows] has each row's targets.

    Rows need not divide. There are no more micro-batches than a rank has rows, unless a pipeline's timetable needs the
    ``exact_count``. Every rank works out the same split, with no message.
    """
    rows = len(counts)
    if not exact_count:
        micro_batches = min(micro_batches, math.ceil(rows / data_ranks))
    bounds = micro_batch_bounds(rows, data_ranks, micro_batches)
    targets_before = np.concatenate([[0], counts.cumsum()])  # [rows + 1]
    shares = np.diff(targets_before[bounds]) / targets_before[-1]  # [data ranks, micro-batches]

    filler = _filler_rows(counts)
    mine = []
    for start, stop, share in zip(bounds[rank, :-1], bounds[rank, 1:], shares[rank], strict=True):
        mine.append(MicroBatch(range(start, stop) if share else filler, float(share)))
    sizes = np.unique(np.where(shares != 0, np.diff(bounds), len(filler)))
    return BatchSplit(mine, sizes[::-1].tolist())


def _filler_rows(counts: np.ndarray) -> range:
    """The rows that run, at weight zero, in place of a micro-batch with no targets.

    The mean over no targets is NaN, but the rank must still join every collective. So it runs a row that has a target,
    and one more, since batch norm refuses a single row.
    """
    first_with_targets = int(np.flatnonzero(counts)[0])
    start = max(0, min(first_with_targets, len(counts) - 2))
    return range(start, min(start + 2, len(counts)))


def _even_bounds(lengths: np.ndarray, parts: int) -> np.ndarray:
    """[..., parts + 1]: where each length is cut into runs that differ by at most one, longer ones first."""
    cuts = np.arange(parts + 1)
    each, extra = np.divmod(lengths[..., None], parts)
    return cuts * each + np.minimum(cuts, extra)

"""A global batch of which each rank builds only the rows that it computes on."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.data.corpus import Selection
from colo.pipeline.micro_batches import GlobalBatch


class OwnRows(GlobalBatch):
    """This rank's view of one global batch.

    Making one builds the ``expected`` ranges of rows, and may be done on any thread. Then call `count`, on every rank.
    """

    def __init__(self, selection: Selection, expected: Iterable[range], device: torch.device) -> None:
        self._selection, self._device = selection, device
        self._built = {rows: self._build(rows) for rows in dict.fromkeys(expected)}
        self._example = next(iter(self._built.values()))
        self.row_dims = [0] * len(self._example)
        self.tokens = 0

    def count(self, count_targets: Callable[[dict[str, Tensor]], Tensor]) -> OwnRows:
        """Collective: learn every row's number of targets, and the number of tokens in all, from those who built it."""
        # [2, rows]: each row's targets, and each range's tokens under its first row. Ranks that built the same range
        # agree on both, and all others leave zeros, so the maximum over ranks is the whole table.
        table = torch.zeros(2, len(self._selection.places), dtype=torch.long)
        own_targets, own_tokens = table
        for rows, batch in self._built.items():
            if rows:
                own_targets[rows.start : rows.stop] = count_targets(batch)
                own_tokens[rows.start] = self._selection.corpus.count_tokens(batch)
        counts, tokens = Group.world().maximum(table).numpy()
        self.counts, self.tokens = counts, int(np.sum(tokens))
        return self

    def take(self, rows: range) -> dict[str, Tensor]:
        return self._built[rows] if rows in self._built else self._build(rows)

    def outline(self, rows: int) -> dict[str, Tensor]:
        """A batch of the right shapes that takes no memory."""
        return {name: values.new_zeros(()).expand(rows, *values.shape[1:]) for name, values in self._example.items()}

    def _build(self, rows: range) -> dict[str, Tensor]:
        batch = self._selection.batch(rows)
        if self._device.type != "cuda":
            return batch
        # A copy from pageable memory may wait for the GPU's queue. A new thread starts on GPU 0, whatever its rank.
        with torch.cuda.device(self._device):
            return {name: values.pin_memory() for name, values in batch.items()}

"""A global batch of which each rank builds only the rows that it computes on."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.peers import Peers, SharedError
from colo.data.corpus import Selection
from colo.errors import ColoError
from colo.pipeline.micro_batches import GlobalBatch

_FAULT = 2**62  # in place of a number of targets, all of which it exceeds


class OwnRows(GlobalBatch):
    """This rank's view of one global batch.

    Making one builds the ``expected`` ranges of rows. Then call `count`. Every rank does both, for the same batches in
    the same order. Make the first training batch on the main thread, since a stream then makes its process group. The
    others may be made on any thread.
    """

    def __init__(self, selection: Selection, expected: Iterable[range], device: torch.device) -> None:
        self._selection, self._device = selection, device
        self._built: dict[range, dict[str, Tensor]] = {}
        self._fault: str | None = None  # in the data. Only this rank may have met it, so `count` raises it on all.
        try:
            selection.corpus.read_together(selection)
            self._built = {rows: self._build(rows) for rows in dict.fromkeys(expected)}
        except ColoError as error:
            self._fault = str(error)
        self._example = next(iter(self._built.values()), {})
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
        if self._fault is not None:
            own_targets[0] = _FAULT
        counts, tokens = Group.world().maximum(table).numpy()
        if counts[0] == _FAULT:
            faults = Peers().gather(self._fault)
            raise SharedError(next(fault for fault in faults if fault is not None))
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

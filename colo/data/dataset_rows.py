"""The global batches of a user's dataset, of which each rank loads only the rows that it computes on.

A collate function may pad to the longest row that it is given. One device would pad to the longest of the whole batch.
So where the ranks' shapes differ, they pass the widest rows around, and collate their own again beside those.
"""

from __future__ import annotations

import functools
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from colo.comm.collectives import Group
from colo.comm.peers import Peers, SharedError
from colo.data.corpus import Selection
from colo.data.dataset import DatasetCorpus
from colo.errors import ColoError
from colo.pipeline import batches
from colo.pipeline.micro_batches import GlobalBatch

Wanted = tuple[Selection, list[range]]  # a global batch, and the runs of it that this rank will read
CountTargets = Callable[[Any], Tensor]


class _Loaded(NamedTuple):
    """What a worker hands over of one global batch."""

    parts: dict[range, Any]  # collated
    # The rows themselves by their numbers, in case they must be collated again. Pickled, since torch would give each
    # of their tensors a file of shared memory.
    samples: bytes = b""
    fault: str | None = None  # only this rank may have met it, so `DatasetRows.count` raises it on all


def load_batches(
    corpus: DatasetCorpus, wanted: Callable[[int], Wanted], count: int, device: torch.device
) -> Iterator[DatasetRows]:
    """This rank's view of the global batches `wanted(0)` to `wanted(count - 1)`. Closing it ends the workers."""
    reader = _Reader(corpus, wanted, count)
    loaded: Iterable[_Loaded] = map(reader.__getitem__, range(count))
    if corpus.workers and count > 1:
        # Forked, so that they share the dataset that this rank has made. The generator spares the global one a draw.
        options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
        loaded = DataLoader(
            reader, None, num_workers=corpus.workers, collate_fn=_as_it_is, worker_init_fn=_start_worker, **options
        )
    for number, each in enumerate(loaded):
        yield DatasetRows(corpus, wanted(number)[0], each, device)


def _as_it_is(loaded: Any) -> Any:
    return loaded


def _start_worker(_: int) -> None:
    """A scheduler signals every process of a job. The rank needs its workers until it has finished its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class _Reader(Dataset):
    """Its items are this rank's parts of the global batches."""

    def __init__(self, corpus: DatasetCorpus, wanted: Callable[[int], Wanted], count: int) -> None:
        self._corpus = corpus
        self._wanted = wanted
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> _Loaded:
        corpus = self._corpus
        selection, runs = self._wanted(number)
        try:
            if not corpus.rows_are_separate:
                return _Loaded({range(len(selection.places)): corpus.whole(selection)})
            parts = {}
            samples: dict[int, Any] = {}
            for rows in [rows for rows in runs if rows] or [range(1)]:  # a rank with no rows needs one for its shapes
                samples |= zip(rows, corpus.samples(selection, rows), strict=True)
                parts[rows] = corpus.collated([samples[number] for number in rows])
            may_pad = corpus.collate_rows is not None
            return _Loaded(parts, pickle.dumps(samples) if may_pad else b"")
        except ColoError as error:
            return _Loaded({}, fault=str(error))


class DatasetRows(GlobalBatch):
    """This rank's view of one global batch. Every rank calls `count` before anything else, as for `OwnRows`."""

    def __init__(self, corpus: DatasetCorpus, selection: Selection, loaded: _Loaded, device: torch.device) -> None:
        self._corpus = corpus
        self._selection = selection
        self._loaded = loaded
        self._device = device
        self._parts = dict(loaded.parts)
        self._widest: list[Any] = []  # the rows that the whole batch is padded to, if that matters
        self.tokens = 0

    def count(self, count_targets: CountTargets) -> DatasetRows:
        """Collective: agree on the shapes, and learn every row's number of targets and the number of tokens in all."""
        peers = Peers()
        self._share_fault(peers, self._loaded.fault)
        example = next(iter(self._parts.values()))
        leaves, paths, _ = batches.flatten(example)
        dims = self._corpus.batch_dims
        self.row_dims = [dims.get(path) for leaf, path in zip(leaves, paths, strict=True) if isinstance(leaf, Tensor)]
        if self._corpus.rows_are_separate:
            self._pad_alike(peers)

        # Ranks that have the same rows agree on their entries, and all others leave zeros.
        table = torch.zeros(2, len(self._selection.places), dtype=torch.long)
        own_targets, own_tokens = table
        fault = None
        try:
            for rows, part in self._parts.items():
                own_targets[rows.start : rows.stop] = count_targets(part)
                own_tokens[rows.start : rows.stop] = _tokens_by_row(part, len(rows))
        except ColoError as error:
            fault = str(error)
        self._share_fault(peers, fault)
        self.counts, tokens = Group.world().maximum(table).numpy()
        self.tokens = int(tokens.sum())
        return self

    def take(self, rows: range) -> Any:
        part = self._slice_of_part(rows)
        if part is None:
            part = self._collate(self._corpus.samples(self._selection, rows))
        if self._device.type != "cuda":
            return part
        return batches.map_tensors(part, Tensor.pin_memory)  # a copy from pageable memory may wait for the GPU

    def outline(self, rows: int) -> Any:
        """A batch of the right shapes that takes no memory."""
        leaves, paths, rebuild = batches.flatten(next(iter(self._parts.values())))
        for place, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
            dim = self._corpus.batch_dims.get(path)
            if isinstance(leaf, Tensor) and dim is not None:
                leaves[place] = leaf.new_zeros(()).expand(*leaf.shape[:dim], rows, *leaf.shape[dim + 1 :])
        return rebuild(leaves)

    def _slice_of_part(self, rows: range) -> Any:
        for held, part in self._parts.items():
            if not rows or (held.start <= rows.start and rows.stop <= held.stop):
                start = max(rows.start - held.start, 0)
                return batches.take_rows(part, start, start + len(rows), self._corpus.batch_dims)
        return None

    def _collate(self, samples: list[Any]) -> Any:
        batch = self._corpus.collated(samples + self._widest)
        return batches.take_rows(batch, 0, len(samples), self._corpus.batch_dims)

    def _share_fault(self, peers: Peers, fault: str | None) -> None:
        if peers.maximum([int(fault is not None)])[0]:
            raise SharedError(next(each for each in peers.gather(fault) if each is not None))

    def _pad_alike(self, peers: Peers) -> None:
        """Collective. Gives every part the shapes that it would have as a part of the whole batch."""
        largest = self._sizes_if_unequal(peers)
        if largest is None:
            return
        if self._corpus.collate_rows is None:
            raise SharedError("The rows of task.dataset differ in shape. Name a function that pads them: task.collate.")

        # For each size, the first rank that has a row so large sends that row.
        samples = pickle.loads(self._loaded.samples)
        sizes_alone = functools.cache(lambda number: self._sizes(self._corpus.collated([samples[number]])))
        own = [next((n for n in samples if sizes_alone(n)[at] == size), None) for at, size in enumerate(largest)]
        senders = peers.maximum([-peers.size if number is None else -peers.rank for number in own])
        for sender in sorted({-negated for negated in senders} - {peers.size}):
            numbers = {number for number, each in zip(own, senders, strict=True) if each == -sender}
            to_send = [sample for number, sample in samples.items() if number in numbers]
            self._widest += peers.broadcast(sender, to_send.copy)

        for rows, part in self._parts.items():
            if self._sizes(part) != largest:
                self._parts[rows] = self._collate([samples[number] for number in rows])
        if self._sizes_if_unequal(peers) is not None:
            raise SharedError(
                "task.collate gives shapes that do not follow from the longest row, so the ranks cannot agree on "
                "them. Pad each batch to its longest row, or to a fixed length."
            )

    def _sizes_if_unequal(self, peers: Peers) -> list[int] | None:
        """Collective. The largest of each size over all ranks' parts, or None if all parts have the same."""
        sizes = np.array([self._sizes(part) for part in self._parts.values()], np.int64)
        # One message for both. The least are negated, so that the maximum finds them.
        both = peers.maximum([*sizes.max(0).tolist(), *(-sizes.min(0)).tolist(), 0])[:-1]
        largest, negated_least = both[: sizes.shape[1]], both[sizes.shape[1] :]
        return None if largest == [-size for size in negated_least] else largest

    def _sizes(self, batch: Any) -> list[int]:
        """Those of all tensors' dimensions but the ones that count rows."""
        sizes = []
        for tensor, row_dim in zip(batches.tensors_in(batch), self.row_dims, strict=True):
            sizes += [size for dim, size in enumerate(tensor.shape) if dim != row_dim]
        return sizes


def _tokens_by_row(batch: Any, rows: int) -> Tensor:
    """[rows], for throughput. A row counts as one token, unless the batch has `input_ids` as Hugging Face's do."""
    ids = batch.get("input_ids") if hasattr(batch, "get") else None
    if not isinstance(ids, Tensor) or len(ids) != rows:
        return torch.ones(rows, dtype=torch.long)
    mask = batch.get("attention_mask")
    is_real = mask.ne(0) if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids)
    return is_real.reshape(rows, -1).sum(1)

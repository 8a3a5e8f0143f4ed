"""Splits whose rows are sequences: several of another split's rows end to end, or a window of several documents.

A sequence has the arrays `input_ids` and `labels`, and `starts`, where each of its rows begins. Which rows share a
sequence is settled once and cached, so any rank finds any sequence at once, and a position is still one number.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from colo.data.cache import Arrays, RowStore, cached, digest_of
from colo.data.corpus import CorpusSplit
from colo.data.order import permute

STARTS = "starts"

_VERSION = 1  # raise it whenever the same rows would be packed differently
_SEQUENCES_A_RUN = 64  # where rows keep their order, they share sequences only within a run of about this many
_TOKENS_AT_ONCE = 2**22


@dataclass(frozen=True)
class _Sequences:
    """What these splits have in common."""

    source: CorpusSplit

    width = None  # their rows differ, as those of a split without windows do

    @property
    def store(self) -> RowStore:
        return self.source.store


@dataclass(frozen=True)
class PackedRows(_Sequences):
    """Each row of `source` in exactly one sequence. Make one with `pack_rows`.

    `table` has the source's `places` in their packed order, the `bounds` of each sequence among those, and the
    `tokens` of each sequence.
    """

    table: RowStore

    @property
    def count(self) -> int:
        return self.table.columns["tokens"]["size"]

    @property
    def tokens(self) -> int:
        return self.table.facts["tokens"]

    def rows(self, places: np.ndarray) -> list[Arrays]:
        members, bounds = self.table.values("places"), self.table.values("bounds")
        runs = [members[bounds[place] : bounds[place + 1]] for place in places.tolist()]
        # All in one call, since a scattered source finds many rows about as fast as one.
        rows = iter(self.source.rows(np.concatenate([members[:0], *runs])))
        return [_joined([next(rows) for _ in run]) for run in runs]

    def widest(self, places: np.ndarray) -> set[int]:
        return {int(np.argmax(self.table.values("tokens")[places]))}

    def longest(self, name: str) -> int:
        return self.table.facts["most_rows"] if name == STARTS else self.table.columns["tokens"]["largest"]

    def fingerprint(self) -> str:
        digests = {name: column["digest"] for name, column in self.table.columns.items()}
        return digest_of([self.source.fingerprint(), digests])


@dataclass(frozen=True)
class SingleRows(_Sequences):
    """Each row of `source` as a sequence of its own."""

    @property
    def count(self) -> int:
        return self.source.count

    def rows(self, places: np.ndarray) -> list[Arrays]:
        return [_joined([row]) for row in self.source.rows(places)]

    def widest(self, places: np.ndarray) -> set[int]:
        return self.source.widest(places)

    def longest(self, name: str) -> int:
        return 1 if name == STARTS else self.source.longest(name)

    def fingerprint(self) -> str:
        return self.source.fingerprint()


@dataclass(frozen=True)
class DocumentEnd:
    """The token that ends each document of packed text."""

    token: int
    also_starts: bool  # a tokenizer may put the same token before each document too

    def starts_in(self, ids: np.ndarray) -> np.ndarray:
        """For windows of [..., width], whether each token is the first of a document or of its window."""
        is_end = ids == self.token
        is_start = np.ones_like(is_end)
        is_start[..., 1:] = is_end[..., :-1]
        if self.also_starts:
            is_start[..., 1:] &= is_end[..., 1:]
        return is_start


@dataclass(frozen=True)
class DocumentWindows(_Sequences):
    """The windows of packed text, with each document in them as a row. Make one with `separate_documents`."""

    end: DocumentEnd
    most_rows: int

    @property
    def count(self) -> int:
        return self.source.count

    def rows(self, places: np.ndarray) -> list[Arrays]:
        sequences: list[Arrays] = []
        for window in self.source.rows(places):
            ids = window["input_ids"]
            sequences.append({"input_ids": ids, "labels": ids, STARTS: np.flatnonzero(self.end.starts_in(ids))})
        return sequences

    def widest(self, places: np.ndarray) -> set[int]:
        return set()

    def longest(self, name: str) -> int:
        return self.most_rows if name == STARTS else self.source.longest("input_ids")

    def fingerprint(self) -> str:
        return digest_of([self.source.fingerprint(), self.end.token, self.end.also_starts])


def pack_rows(source: CorpusSplit, room: int, shuffle: bool, cache: Path) -> PackedRows:
    """Sequences of at most `room` tokens. No row may be longer than that."""

    def make_table(facts: dict[str, Any]) -> Iterator[Arrays]:
        places = np.arange(source.count)
        if shuffle:
            # Otherwise neighbours in a sorted file would share sequences.
            places = permute(places, source.count, "packing")
        lengths = source.store.lengths("input_ids", source._indices(places))
        sequence_of_row = fill_sequences(lengths, room) if shuffle else _fill_in_order(lengths, room)
        rows_in_each = np.bincount(sequence_of_row)
        facts.update(most_rows=int(rows_in_each.max()), tokens=int(lengths.sum()))
        yield {
            "places": places[np.argsort(sequence_of_row, kind="stable")],
            "bounds": np.concatenate([[0], rows_in_each.cumsum()]),
            "tokens": np.bincount(sequence_of_row, weights=lengths).astype(np.int64),
        }

    return PackedRows(source, cached(cache, ["packing", _VERSION, source.fingerprint(), room, shuffle], make_table))


def separate_documents(source: CorpusSplit, end: DocumentEnd, cache: Path) -> DocumentWindows:
    """Attention must know the most documents that a window has, so the first call reads all of the text."""

    def count_documents(_: dict[str, Any]) -> Iterator[Arrays]:
        step = max(1, _TOKENS_AT_ONCE // source.longest("input_ids"))
        most = 1
        for start in range(0, source.count, step):
            windows = source.rows(np.arange(start, min(start + step, source.count)))
            ids = np.stack([window["input_ids"] for window in windows])
            most = max(most, int(end.starts_in(ids).sum(1).max()))
        yield {"most_rows": np.array([most])}

    key = ["documents", _VERSION, source.fingerprint(), end.token, end.also_starts]
    return DocumentWindows(source, end, cached(cache, key, count_documents).columns["most_rows"]["largest"])


def fill_sequences(lengths: np.ndarray, room: int) -> np.ndarray:
    """The number of each row's sequence. Sequences are numbered in the order of their first rows.

    This works on the histogram of the lengths: it picks lengths that fill one sequence, and repeats that pattern until
    one of them runs out. So the loop is about as long as there are different lengths, however many rows there are.
    """
    by_length = np.argsort(lengths, kind="stable")
    distinct, firsts, counts = np.unique(lengths[by_length], return_index=True, return_counts=True)
    next_row = dict(zip(distinct.tolist(), firsts.tolist(), strict=True))  # by length, a place in `by_length`
    histogram = _Histogram(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    sequence_of_row = np.empty(len(lengths), np.int64)
    made = 0
    while histogram.rows:
        pattern = histogram.pattern(room)
        repeats = min(histogram.counts[length] // copies for length, copies in pattern.items())
        sequences = np.arange(made, made + repeats)
        for length, copies in pattern.items():
            start, stop = next_row[length], next_row[length] + repeats * copies
            sequence_of_row[by_length[start:stop]] = sequences.repeat(copies)
            next_row[length] = stop
            histogram.remove(length, repeats * copies)
        made += repeats

    _, first_rows = np.unique(sequence_of_row, return_index=True)
    return np.argsort(np.argsort(first_rows))[sequence_of_row]


class _Histogram:
    """How many rows of each length have no sequence yet."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts = counts
        self.rows = sum(counts.values())
        self._tokens = sum(length * count for length, count in counts.items())
        self._first_mean = self._tokens / self.rows
        self._lengths = sorted(counts)  # those that are left

    def remove(self, length: int, rows: int) -> None:
        self.counts[length] -= rows
        self.rows -= rows
        self._tokens -= length * rows
        if not self.counts[length]:
            del self._lengths[bisect_right(self._lengths, length) - 1]

    def pattern(self, room: int) -> dict[int, int]:
        """How many rows of each length to put in one sequence: mostly the longest that fit (first fit, decreasing)."""
        longest = self._lengths[-1]
        pattern = {longest: 1}
        free = room - longest

        def add(length: int, wanted: int) -> int:
            nonlocal free
            copies = min(wanted, free // length, self.counts[length] - pattern.get(length, 0))
            if copies:
                pattern[length] = pattern.get(length, 0) + copies
                free -= copies * length
            return copies

        # Left to the end, the shortest rows would crowd a few sequences, and attention's workspace grows with the
        # fullest. So once the rows that are left have grown short, each sequence takes its share of the shortest.
        mean = self._tokens / self.rows
        wanted = int(room / mean) if mean < self._first_mean / 2 else 0
        for length in self._lengths:
            if not wanted or length > free:
                break
            wanted -= add(length, wanted)

        end = len(self._lengths)
        while end := bisect_right(self._lengths, free, hi=end):
            end -= 1
            add(self._lengths[end], room)
        return pattern


def _fill_in_order(lengths: np.ndarray, room: int) -> np.ndarray:
    """As `fill_sequences`, but no row moves far from its place."""
    run_of_row = lengths.cumsum() // (_SEQUENCES_A_RUN * room)
    bounds = [0, *(np.flatnonzero(np.diff(run_of_row)) + 1).tolist(), len(lengths)]
    sequence_of_row = np.empty(len(lengths), np.int64)
    made = 0
    for start, stop in pairwise(bounds):
        sequence_of_row[start:stop] = made + fill_sequences(lengths[start:stop], room)
        made = int(sequence_of_row[start:stop].max()) + 1
    return sequence_of_row


def _joined(rows: list[Arrays]) -> Arrays:
    lengths = np.array([len(row["input_ids"]) for row in rows])
    sequence = {name: np.concatenate([row[name] for row in rows]) for name in ("input_ids", "labels")}
    return sequence | {STARTS: lengths.cumsum() - lengths}

"""A corpus: cached rows, the order in which they come, and their batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from colo.data.cache import Arrays, Store, digest_of
from colo.data.order import permute
from colo.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from colo.data.images import ImageFormat

IGNORE = -100


@dataclass(frozen=True)
class Encoding:
    """What a task needs in order to turn rows into ids, and ids into batches."""

    kind: str
    seq_len: int
    pad_id: int = 0
    vocab_size: int | None = None
    tokenizer: Tokenizer | None = None
    image: ImageFormat | None = None


class Batcher(Protocol):
    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> dict[str, Tensor]: ...

    def count_tokens(self, batch: dict[str, Tensor]) -> int: ...


@dataclass(frozen=True)
class Split:
    """`count` rows of a store from `start`, which are windows of `width` tokens if its text is packed.

    With `scatter`, those are places in one fixed shuffle of the store, so that a file sorted by label is split fairly.
    `classes` turns the store's label numbers into the model's.
    """

    store: Store
    start: int
    count: int
    width: int | None = None
    scatter: bool = False
    classes: tuple[int, ...] | None = None

    def rows(self, places: np.ndarray) -> list[Arrays]:
        indices = self._indices(places)
        if self.width:
            tokens = self.store.values("input_ids")
            return [{"input_ids": tokens[i * self.width : (i + 1) * self.width]} for i in indices.tolist()]
        rows: list[Arrays] = [self.store.row(i) for i in indices.tolist()]
        if self.classes:
            return [{**row, "labels": np.array([self.classes[row["labels"][0]]])} for row in rows]
        return rows

    def widest(self, places: np.ndarray) -> set[int]:
        """Which of these rows, by their number, a batch of them is padded to. No row is read."""
        if self.width:
            return set()
        indices = self._indices(places)
        return {int(np.argmax(self.store.lengths(name, indices))) for name in self.store.columns}

    def longest(self, name: str) -> int:
        return self.width or self.store.columns[name]["longest"]

    def fingerprint(self) -> str:
        digests = {name: column["digest"] for name, column in self.store.columns.items()}
        return digest_of([digests, self.start, self.count, self.width, self.scatter, self.classes])

    def _indices(self, places: np.ndarray) -> np.ndarray:
        indices = places + self.start
        return permute(indices, len(self.store), "split") if self.scatter else indices


@dataclass(frozen=True)
class Selection:
    """The rows of one global batch, before any is read."""

    corpus: Corpus
    split: Split
    places: np.ndarray
    stream: str  # with a row's position in that stream, this seeds whatever is random about the row
    position: int

    def batch(self, rows: range | None = None) -> dict[str, Tensor]:
        """Some of the rows, by default all, just as they are in the whole batch."""
        numbers = list(range(len(self.places)) if rows is None else rows)
        count = len(numbers)
        # The longest rows come along, so that the padding is the whole batch's.
        numbers += sorted(self._widest.difference(numbers))
        numbers = numbers or [0]
        seeds = [f"{self.stream}/{self.position + number}" for number in numbers]
        batch = self.corpus.task.collate(self.split.rows(self.places[numbers]), self.corpus.encoding, seeds)
        return {name: values[:count] for name, values in batch.items()}

    @cached_property
    def _widest(self) -> set[int]:
        return self.split.widest(self.places)


@dataclass(frozen=True)
class Corpus:
    """Encoded rows, ready for any rank to read. It pickles small: the rows stay in memory-mapped files."""

    task: Batcher
    encoding: Encoding
    train: Split
    val: Split | None
    shuffle: bool
    seed: int
    label_names: tuple[str, ...] | None = None
    # The tokens that end a trained answer or turn. A chat template's may differ from the tokenizer's own end token.
    stop_token_ids: tuple[int, ...] = ()

    @property
    def train_rows(self) -> int:
        return self.train.count

    @property
    def val_rows(self) -> int:
        return self.val.count if self.val else 0

    @property
    def seq_len(self) -> int:
        """The length of the longest row; 1 for images."""
        return max((rows.shape[1] for rows in self.example_batch(1).values() if rows.ndim == 2), default=1)

    @property
    def largest_id(self) -> int:
        names = ("input_ids",) if self.label_names else ("input_ids", "labels")
        stores = [split.store for split in (self.train, self.val) if split]
        return max((s.columns[name]["largest"] for s in stores for name in names if name in s.columns), default=0)

    def train_batch(self, position: int, size: int) -> dict[str, Tensor]:
        return self.select_train(position, size).batch()

    def select_train(self, position: int, size: int) -> Selection:
        """Rows [position, position + size) of the endless stream of epochs."""
        epochs, places = np.divmod(np.arange(position, position + size), self.train.count)
        if self.shuffle:
            for epoch in np.unique(epochs).tolist():
                places[epochs == epoch] = permute(places[epochs == epoch], self.train.count, f"{self.seed}/{epoch}")
        return Selection(self, self.train, places, str(self.seed), position)

    def val_batches(self, size: int) -> Iterator[dict[str, Tensor]]:
        return (selection.batch() for selection in self.select_val(size))

    def select_val(self, size: int, limit: int | None = None) -> Iterator[Selection]:
        """Each validation row once, or the first ``limit``, and the same under any seed."""
        if self.val is None:
            return
        count = min(self.val.count, limit or self.val.count)
        for start in range(0, count, size):
            yield Selection(self, self.val, np.arange(start, min(start + size, count)), "val", start)

    def example_batch(self, size: int) -> dict[str, Tensor]:
        """A batch with the keys that all have, at the longest length."""
        splits = [split for split in (self.train, self.val) if split]
        rows = self.train.rows(np.arange(size) % self.train.count)
        lengths = {name: max(split.longest(name) for split in splits) for name in rows[0]}
        # Only one row is stretched: a batch with no padding at all lets a model skip its mask.
        rows[0] = {name: np.resize(values, lengths[name]) for name, values in rows[0].items()}
        return self.task.collate(rows, self.encoding, [f"example/{index}" for index in range(size)])

    def count_tokens(self, batch: dict[str, Tensor]) -> int:
        return self.task.count_tokens(batch)

    def fingerprint(self) -> dict[str, Any]:
        """Equal for two corpora that give the same training batches, wherever their files are."""
        return {
            "rows": self.train.count,
            "content": self.train.fingerprint(),
            "shuffle": self.shuffle,
            "labels": self.label_names and list(self.label_names),
        }

"""A corpus: cached rows, the order in which they come, and their batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
        indices = places + self.start
        if self.scatter:
            indices = permute(indices, len(self.store), "split")
        if self.width:
            tokens = self.store.values("input_ids")
            return [{"input_ids": tokens[i * self.width : (i + 1) * self.width]} for i in indices.tolist()]
        rows: list[Arrays] = [self.store.row(i) for i in indices.tolist()]
        if self.classes:
            return [{**row, "labels": np.array([self.classes[row["labels"][0]]])} for row in rows]
        return rows

    def longest(self, name: str) -> int:
        return self.width or self.store.columns[name]["longest"]

    def fingerprint(self) -> str:
        digests = {name: column["digest"] for name, column in self.store.columns.items()}
        return digest_of([digests, self.start, self.count, self.width, self.scatter, self.classes])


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
        """Rows [position, position + size) of the endless stream of epochs."""
        epochs, places = np.divmod(np.arange(position, position + size), self.train.count)
        if self.shuffle:
            for epoch in np.unique(epochs).tolist():
                places[epochs == epoch] = permute(places[epochs == epoch], self.train.count, f"{self.seed}/{epoch}")
        seeds = [f"{self.seed}/{index}" for index in range(position, position + size)]
        return self.task.collate(self.train.rows(places), self.encoding, seeds)

    def val_batches(self, size: int) -> Iterator[dict[str, Tensor]]:
        """Each validation row once, and the same under any seed."""
        if self.val is None:
            return
        for start in range(0, self.val.count, size):
            places = np.arange(start, min(start + size, self.val.count))
            yield self.task.collate(self.val.rows(places), self.encoding, [f"val/{place}" for place in places])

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

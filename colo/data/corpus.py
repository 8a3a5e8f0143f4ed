"""A corpus: cached rows, the order in which they come, and their batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from colo.data.cache import Arrays, RowStore, digest_of
from colo.data.id_limit import IdLimit
from colo.data.limits import require_batch_fits
from colo.data.order import permute
from colo.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor, nn

    from colo.data.images import ImageFormat

IGNORE = -100  # the label of a token that is no target


def is_training_seed(seed: str) -> bool:
    """Whether a row's seed is from `select_train`, whose stream is the run's seed. All other streams are words."""
    stream, _, position = seed.partition("/")
    return bool(position) and stream.removeprefix("-").isdigit()


@dataclass(frozen=True)
class Encoding:
    """What a task needs in order to turn rows into ids, and ids into batches."""

    kind: str  # that of the rows' form, such as `packed` or `ids`
    seq_len: int
    pad_id: int = 0
    vocab_size: int | None = None
    tokenizer: Tokenizer | None = None
    image: ImageFormat | None = None
    class_count: int = 2  # known once a classifier's labels have been numbered


class Batcher(Protocol):
    """The part of a `Task` that a corpus needs."""

    classifies: ClassVar[bool]

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> dict[str, Tensor]: ...

    def count_targets(self, batch: dict[str, Tensor]) -> Tensor: ...

    def count_tokens(self, batch: dict[str, Tensor]) -> int: ...


@dataclass(frozen=True)
class CorpusSplit:
    """`count` rows of a store from `start`, which are windows of `width` tokens if its text is packed.

    With `scatter`, those are places in one fixed shuffle of the store, so that a file sorted by label is split fairly.
    `classes` turns the store's label numbers into the model's.
    """

    store: RowStore
    start: int
    count: int
    width: int | None = None
    scatter: bool = False
    classes: tuple[int, ...] | None = None

    def rows(self, places: np.ndarray) -> list[Arrays]:
        """The rows at these places, which run from 0 to `count`."""
        return [self._row(index) for index in self._indices(places).tolist()]

    def widest(self, places: np.ndarray) -> set[int]:
        """Which of these rows, by their number, a batch of them is padded to. No row is read."""
        if self.width:
            return set()
        indices = self._indices(places)
        return {int(np.argmax(self.store.lengths(name, indices))) for name in self.store.columns}

    def longest(self, name: str) -> int:
        """The length of the longest row of a column, in the whole store."""
        return self.width or self.store.columns[name]["longest"]

    def fingerprint(self) -> str:
        """Equal for two splits with the same rows. Checkpoints store it, so it must not change between releases."""
        digests = {name: column["digest"] for name, column in self.store.columns.items()}
        return digest_of([digests, self.start, self.count, self.width, self.scatter, self.classes])

    def _row(self, index: int) -> Arrays:
        if self.width:
            start = index * self.width
            return {"input_ids": self.store.values("input_ids")[start : start + self.width]}
        row = self.store.row(index)
        if self.classes:
            row["labels"] = np.array([label if label < 0 else self.classes[label] for label in row["labels"]])
        return row

    def _indices(self, places: np.ndarray) -> np.ndarray:
        """Where these places of the split are in the store."""
        indices = places + self.start
        return permute(indices, len(self.store), "split") if self.scatter else indices


@dataclass(frozen=True)
class Selection:
    """The rows of one global batch, before any is read."""

    corpus: Corpus
    split: CorpusSplit
    places: np.ndarray
    stream: str  # with a row's position in that stream, this seeds whatever is random about the row
    position: int

    def batch(self, rows: range | None = None) -> dict[str, Tensor]:
        """Some of the rows, by default all, just as they are in the whole batch."""
        numbers = list(range(len(self.places)) if rows is None else rows)
        count = len(numbers)
        # The longest rows come along, so that the padding is the whole batch's.
        numbers += sorted(self._widest.difference(numbers))
        numbers = numbers or [0]  # a batch of no rows takes its shape from one
        seeds = [f"{self.stream}/{self.position + number}" for number in numbers]
        batch = self.corpus.collate(self.split.rows(self.places[numbers]), seeds)
        return {name: values[:count] for name, values in batch.items()}

    @cached_property
    def _widest(self) -> set[int]:
        return self.split.widest(self.places)


@dataclass(frozen=True)
class Corpus:
    """Encoded rows, ready for any rank to read. It pickles small: the rows stay in memory-mapped files."""

    task: Batcher
    encoding: Encoding
    train: CorpusSplit
    val: CorpusSplit | None
    shuffle: bool
    seed: int
    label_names: tuple[str, ...] | None = None
    # The tokens that end a trained answer or turn. A chat template's may differ from the tokenizer's own end token.
    stop_token_ids: tuple[int, ...] = ()
    id_limit: IdLimit = field(default_factory=IdLimit)  # shared with the splits whose ids are checked as they are read
    has_conversations: bool = field(default=False, kw_only=True)  # whether rows went through a chat template

    @property
    def train_rows(self) -> int:
        return self.train.count

    @property
    def val_rows(self) -> int:
        return self.val.count if self.val else 0

    @property
    def has_epochs(self) -> bool:
        """Whether positions [0, N * train_rows) are each row exactly N times. Not so in a mixture or a stream."""
        return True

    def val_sources(self) -> dict[str, Corpus]:
        """A mixture's sources that have validation rows, by a name that fits a metric's key. Empty for one source."""
        return {}

    @property
    def seq_len(self) -> int:
        """The length of the longest row; 1 for images."""
        lengths = [values.shape[1] for values in self.example_batch(1).values() if values.ndim == 2]
        return max(lengths, default=1)

    @property
    def largest_id(self) -> int:
        """The largest token id in any row. A classifier's labels are not tokens."""
        token_columns = {"input_ids", "rejected_input_ids"}
        if not self.task.classifies:
            token_columns.add("labels")
        largest = 0
        for split in self._splits:
            for name in split.store.columns.keys() & token_columns:
                largest = max(largest, split.store.columns[name]["largest"])
        return largest

    @property
    def _splits(self) -> list[CorpusSplit]:
        return [self.train] if self.val is None else [self.train, self.val]

    def train_batch(self, position: int, size: int) -> dict[str, Tensor]:
        return self.select_train(position, size).batch()

    def select_train(self, position: int, size: int) -> Selection:
        """Rows [position, position + size) of the endless stream of epochs."""
        epochs, places = np.divmod(np.arange(position, position + size), self.train.count)
        if self.shuffle:
            for epoch in np.unique(epochs).tolist():
                in_epoch = epochs == epoch
                places[in_epoch] = permute(places[in_epoch], self.train.count, f"{self.seed}/{epoch}")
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
        # Only one row is stretched: a batch with no padding at all lets a model skip its mask.
        stretched = {}
        for name, values in self._example_rows(np.arange(1))[0].items():
            stretched[name] = np.resize(values, max(split.longest(name) for split in self._splits))
        require_batch_fits(size, self.task.collate([stretched], self.encoding, ["example/0"]))

        rows = [stretched, *self._example_rows(np.arange(1, size))]
        return self.task.collate(rows, self.encoding, [f"example/{index}" for index in range(size)])

    def _example_rows(self, numbers: np.ndarray) -> list[Arrays]:
        return self.train.rows(numbers % self.train.count)

    def collate(self, rows: Sequence[Arrays], seeds: Sequence[str]) -> dict[str, Tensor]:
        """Rows of one of the splits as a batch."""
        return self.task.collate(rows, self.encoding, seeds)

    def read_together(self, selection: Selection) -> None:
        """Collective. A stream's ranks share the work of encoding these rows. Any other corpus has them already."""

    def state(self, position: int) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON, so that reading can go on at `position`. Any rank's will do."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from a `state`. Call it on every rank, before the first training batch."""

    def fit_to(self, module: nn.Module) -> None:
        """Tells the corpus of the model, whose embeddings limit the ids that were not checked up front."""
        self.id_limit.fit_to(module)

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

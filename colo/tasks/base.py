"""What every task has: the columns it reads, their encoding, its batches and its targets."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Corpus, Encoding
from colo.data.rows import Form, Row
from colo.data.tokenizer import Tokenizer

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class ModelLimits:
    """What a model asks of its data; None where it does not mind, or cannot say."""

    vocab_size: int | None = None
    max_positions: int | None = None
    can_extrapolate: bool = False  # it takes more than `max_positions`, as with rotary positions
    pad_id: int | None = None
    label_names: tuple[str, ...] | None = None
    image_size: tuple[int, int] | None = None
    channels: int = 3
    image_processor: str | None = None  # the folder or hub id that has one
    trust_remote_code: bool = False


class Model(Protocol):
    """The part of a `ModelSource` that loading data needs."""

    @property
    def tokenizer_source(self) -> str | None: ...

    def limits(self) -> ModelLimits: ...


@runtime_checkable
class _HasLogits(Protocol):
    logits: Tensor


class Label(NamedTuple):
    """One spelling of a label in one source."""

    number: int  # its place in the order of arrival, which is what the cache holds
    first_seen: str  # the file and line
    rows: int


class Tally:
    """What encoding saw. It is cached with the rows, so that a later run can say the same.

    A *fate* is something that befell a row, such as `truncated`; `report.py` lists them.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # the rows that met each fate
        self.first: dict[str, str] = {}  # where the first of them is
        self.labels: dict[str, Label] = {}
        self.stop_token_ids: set[int] = set()  # the tokens that end the answers

    def note(self, fate: str, row: Row, detail: str | None = None) -> None:
        self.counts[fate] += 1
        self.first.setdefault(fate, f"{row.where} ({detail})" if detail else row.where)


class Task(ABC):
    """An objective's side of the data. `encode` runs once for each row, into the cache, and `collate` on each batch."""

    name: ClassVar[str]
    forms: ClassVar[tuple[Form, ...]]  # a row is read by the first of these whose columns it has
    longest_row: ClassVar[int] = 512  # in tokens, for text that is not packed, unless `data.seq_len` says otherwise
    classifies: ClassVar[bool] = False
    # From the model's output and its batch, a dict of figures that are summed over the rows. A static method, or None.
    metrics: ClassVar[Any] = None

    @abstractmethod
    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        """The arrays to cache for each row."""

    def forms_to_read(self) -> tuple[Form, ...]:
        """`forms`, for a task whose own depend on its settings."""
        return self.forms

    def recipe(self) -> object:
        """The task's settings that change what `encode` gives."""
        return None

    def window(self, encoding: Encoding) -> int:
        """How many tokens of packed text go into one row."""
        return encoding.seq_len

    def check(self, encoding: Encoding) -> None:  # noqa: B027
        """Refuse an encoding that this task cannot use."""

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        """The rows as tensors of [rows, longest], padded on the right. Each row's seed drives its random choices."""
        fills = {"input_ids": encoding.pad_id, "labels": IGNORE}
        batch = {name: pad([row[name] for row in rows], fills.get(name, 0)) for name in rows[0]}
        batch["attention_mask"] = pad([np.ones(len(row["input_ids"]), np.int64) for row in rows], 0)
        return batch

    def blank_row(self, encoding: Encoding) -> Arrays:
        """A row of the longest shape, for planning without data."""
        ids = np.arange(self.window(encoding)) % (encoding.vocab_size or 2)
        return {"input_ids": ids, "labels": ids}

    def count_targets(self, batch: Batch) -> Tensor:
        """Each row's number of loss targets: [rows]."""
        return (batch["labels"] != IGNORE).reshape(len(batch["labels"]), -1).sum(1)

    def count_tokens(self, batch: Batch) -> int:
        """The batch's tokens without its padding, for throughput."""
        if "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        return batch["input_ids"].numel()

    def metrics_for(self, corpus: Corpus) -> Callable[[Any, Batch], dict[str, Tensor]] | None:
        """`metrics`, for a task whose own depend on its data, such as on the names of its classes."""
        return self.metrics

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        """Further validation figures, from the metrics' means. A metric whose name starts with _ is only for this."""
        return {}


def pad(rows: Sequence[np.ndarray], fill: int) -> Tensor:
    """Rows of any lengths as [rows, longest], filled on the right."""
    padded = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)


def logits_of(output: Any) -> Tensor | None:
    """The logits in what a model returned, if any. A user's model may return any object."""
    if isinstance(output, Mapping):
        return output.get("logits")
    return output.logits if isinstance(output, _HasLogits) else None


def tokenizer_of(encoding: Encoding) -> Tokenizer:
    assert encoding.tokenizer is not None, "only rows of ids or images come without a tokenizer"
    return encoding.tokenizer

"""What every task has: the columns it reads, their encoding, its batches and its targets."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Encoding
from colo.data.rows import Form, Row
from colo.data.tokenizer import Tokenizer

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class ModelLimits:
    """What a model asks of its data; None where it does not mind, or cannot say."""

    vocab_size: int | None = None
    max_positions: int | None = None
    can_extrapolate: bool = False
    pad_id: int | None = None
    label_names: tuple[str, ...] | None = None
    image_size: tuple[int, int] | None = None
    channels: int = 3
    image_processor: str | None = None
    trust_remote_code: bool = False


class Model(Protocol):
    @property
    def tokenizer_source(self) -> str | None: ...

    def limits(self) -> ModelLimits: ...


class Label(NamedTuple):
    number: int
    first_seen: str
    rows: int


class Tally:
    """What encoding saw: how many rows met each fate, where the first one was, and the labels in order of arrival."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}
        self.labels: dict[str, Label] = {}
        self.stop_token_ids: set[int] = set()

    def note(self, fate: str, row: Row) -> None:
        self.counts[fate] += 1
        self.first.setdefault(fate, row.where)


class Task(ABC):
    name: ClassVar[str]
    forms: ClassVar[tuple[Form, ...]]
    longest_row: ClassVar[int] = 512
    classifies: ClassVar[bool] = False
    metrics: Callable[[Any, Batch], dict[str, Tensor]] | None = None

    @abstractmethod
    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        """The arrays to cache for each row."""

    def recipe(self) -> object:
        """The task's settings that change what `encode` gives."""
        return None

    def window(self, encoding: Encoding) -> int:
        """How many tokens of packed text go into one row."""
        return encoding.seq_len

    def check(self, encoding: Encoding) -> None:  # noqa: B027
        """Refuse an encoding that this task cannot use."""

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        fills = {"input_ids": encoding.pad_id, "labels": IGNORE}
        batch = {name: pad([row[name] for row in rows], fills.get(name, 0)) for name in rows[0]}
        batch["attention_mask"] = pad([np.ones(len(row["input_ids"]), np.int64) for row in rows], 0)
        return batch

    def blank_row(self, encoding: Encoding) -> Arrays:
        """A row of the longest shape, for planning without data."""
        ids = np.arange(self.window(encoding)) % (encoding.vocab_size or 2)
        return {"input_ids": ids, "labels": ids}

    def count_targets(self, batch: Batch) -> Tensor:
        """Each row's number of loss targets."""
        return (batch["labels"] != IGNORE).reshape(len(batch["labels"]), -1).sum(1)

    def count_tokens(self, batch: Batch) -> int:
        return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def pad(rows: Sequence[np.ndarray], fill: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)


def logits_of(output: Any) -> Tensor | None:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def tokenizer_of(encoding: Encoding) -> Tokenizer:
    assert encoding.tokenizer is not None, "only rows of ids or images come without a tokenizer"
    return encoding.tokenizer

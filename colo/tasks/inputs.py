"""One source on its way to a corpus: rows that are encoded into the cache, or token shards."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from colo.data import shards
from colo.data.cache import RowStore
from colo.data.columns import Columns
from colo.data.corpus import Corpus, CorpusSplit, Encoding
from colo.data.id_limit import IdLimit
from colo.data.settings import Data
from colo.data.shards import ShardStore, TokenShard, is_shard
from colo.data.sources import Files, Source
from colo.errors import ColoError
from colo.tasks.base import Task
from colo.tasks.reader import Reader
from colo.tasks.report import report_corpus, report_fates

logger = logging.getLogger(__name__)

# Unless told otherwise, this share of the rows is held out, up to this many.
VAL_FRACTION, VAL_ROWS = 0.05, 256


class Input(ABC):
    """A source that has been found and looked into, which is enough to choose its encoding."""

    data: Data
    # These have one item for the training rows, and a second if the validation rows are kept apart.
    names: list[str]
    readers: Sequence[Reader] = ()  # none for shards
    is_checked_whole = True  # whether `load` has seen every id

    @property
    def kind(self) -> str:
        """That of its rows' form."""
        return self.readers[0].first.kind

    @property
    def usual_seq_len(self) -> int | None:
        """The length of a row unless `data.seq_len` gives one, where the source has a say."""
        return None

    @abstractmethod
    def load(self, task: Task, encoding: Encoding, seed: int, id_limit: IdLimit) -> Corpus:
        """Its corpus, whose classes are not yet numbered."""

    def report(self, corpus: Corpus) -> None:
        first = self.readers[0].first
        report_corpus(corpus, self.names, ", ".join(first.column_names or first.values), first.unused_columns)


class CachedInput(Input):
    """Rows that are all encoded before training."""

    def __init__(self, data: Data, sources: list[Source], columns: Columns) -> None:
        self.data, self.names = data, [source.name for source in sources]
        self.readers = [Reader(source, columns, data) for source in sources]
        self.readers[0].check_kind(self.readers[-1].first)

    def load(self, task: Task, encoding: Encoding, seed: int, id_limit: IdLimit) -> Corpus:
        stores = [reader.encode(task, encoding) for reader in self.readers]
        for name, store in zip(self.names, stores, strict=True):
            report_fates(name, store, encoding)
        if stores[0].columns.keys() != stores[-1].columns.keys():
            raise ColoError(f"{self.names[0]} and {self.names[-1]} must have the same columns.")
        train, val = _train_and_val(stores, self.names, task, encoding, self.data)
        stop_token_ids = tuple(stores[0].facts["stop_token_ids"])
        return Corpus(task, encoding, train, val, self.data.shuffle, seed, None, stop_token_ids, id_limit)


class ShardInput(Input):
    """Token shards, which are packed text that needs no encoding."""

    def __init__(self, data: Data, sources: list[Source], task: Task) -> None:
        self.data, self.names = data, [source.name for source in sources]
        if not any(form.kind == "packed" for form in task.forms):
            raise ColoError(
                f"{self.names[0]} holds token shards, which task={task.name} cannot train on. Use task=causal_lm or "
                "task=masked_lm, or give rows with the task's columns."
            )
        self._shards = []
        for source in sources:
            paths = source.paths if isinstance(source, Files) else []
            others = [str(path) for path in paths if not is_shard(path)]
            if others or not paths:
                raise ColoError(
                    f"{(others or [source.name])[0]} is no token shard, but the rest of {' and '.join(self.names)} "
                    "is. Name the shards alone, or give each kind its own entry in data.mix."
                )
            self._shards.append([TokenShard.open(path, data.token_dtype) for path in paths])

    @property
    def kind(self) -> str:
        return "packed"

    @property
    def usual_seq_len(self) -> int | None:
        return self._shards[0][0].row_length

    def load(self, task: Task, encoding: Encoding, seed: int, id_limit: IdLimit) -> Corpus:
        stores = [ShardStore(each, id_limit) for each in self._shards]
        self.is_checked_whole = all(store.is_checked_whole for store in stores)
        train, val = _train_and_val(stores, self.names, task, encoding, self.data)
        return Corpus(task, encoding, train, val, self.data.shuffle, seed, id_limit=id_limit)

    def report(self, corpus: Corpus) -> None:
        train = self._shards[0]
        details = f"{sum(shard.tokens for shard in train):,} tokens of {train[0].dtype.name}"
        if not self.is_checked_whole:
            details += f"; {shards.SPANS * shards.SPAN_TOKENS:,} ids are checked, and the rest as they are read"
        report_corpus(corpus, self.names, details)


def holds_shards(source: Source) -> bool:
    return isinstance(source, Files) and any(map(is_shard, source.paths))


def _train_and_val(
    stores: Sequence[RowStore], names: list[str], task: Task, encoding: Encoding, data: Data
) -> tuple[CorpusSplit, CorpusSplit | None]:
    train = whole_split(stores[0], names[0], task, encoding, must_fill_a_row=data.seq_len is not None)
    if len(stores) == 1:
        return _hold_out(train, data)
    return train, whole_split(stores[1], names[1], task, encoding)


def whole_split(
    store: RowStore, name: str, task: Task, encoding: Encoding, must_fill_a_row: bool = False
) -> CorpusSplit:
    """All of a store. Packed text is cut into rows of equal length, and too short a text is one shorter row."""
    if encoding.kind != "packed":
        return CorpusSplit(store, 0, len(store))
    tokens, width = store.columns["input_ids"]["size"], task.window(encoding)
    if tokens < 2 or (must_fill_a_row and tokens < width):
        raise ColoError(
            f"{name} holds {tokens} tokens, which do not fill one row of {encoding.seq_len}. "
            "Lower data.seq_len, or give more text."
        )
    width = min(width, tokens)
    return CorpusSplit(store, 0, tokens // width, width)


def _hold_out(whole: CorpusSplit, data: Data) -> tuple[CorpusSplit, CorpusSplit | None]:
    """The training rows and the validation rows, of which each has at least one."""
    if data.val_fraction == 0:
        return whole, None
    if whole.count == 1:
        if data.val_fraction:
            raise ColoError(
                f"data.val_fraction={data.val_fraction} cannot split one row. Give more data, a lower data.seq_len "
                "or data.val_path, or set data.val_fraction=0."
            )
        logger.warning("There is only one row, so none is held out for evaluation.")
        return whole, None
    wanted = whole.count * data.val_fraction if data.val_fraction else min(whole.count * VAL_FRACTION, VAL_ROWS)
    held = min(max(1, round(wanted)), whole.count - 1)
    # Neighbouring windows share a document, so packed text holds out its end.
    whole = replace(whole, scatter=data.shuffle and whole.width is None)
    return replace(whole, count=whole.count - held), replace(whole, start=whole.count - held, count=held)

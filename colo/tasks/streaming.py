"""`data.streaming`: from a source to a stream, reading no more of it than its first rows."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from colo.data import lanes
from colo.data.cache import digest_of
from colo.data.columns import Columns
from colo.data.corpus import Corpus, CorpusSplit, Encoding
from colo.data.id_limit import IdLimit
from colo.data.lanes import Encoded, StreamRecipe, size_of
from colo.data.parts import SourceParts, parts_of
from colo.data.rows import Row
from colo.data.settings import Data
from colo.data.sources import Source
from colo.data.stream import Stream, StreamSplit
from colo.errors import ColoError
from colo.tasks.base import Tally, Task
from colo.tasks.inputs import VAL_FRACTION, VAL_ROWS, Input, whole_split
from colo.tasks.reader import Reader, recipe_of, require_same_kind
from colo.tasks.report import fate_warnings, report_fates

logger = logging.getLogger(__name__)

# In characters: how much of the training rows is looked at to hold some out, and the most of a validation source.
_LOOKED_AT, _MOST_VALIDATION = 2**23, 2**21


def check_can_stream(data: Data, task: Task) -> None:
    """Refuses the settings that need to see all rows before the first step."""
    if task.classifies:
        setting, need = f"task={task.name}", "numbers its classes after it has seen every label"
    elif data.tokenizer == "chars":
        setting, need = "data.tokenizer=chars", "makes its alphabet from all the text"
    elif data.pack:
        setting, need = "data.pack=true", "chooses the rows of each sequence from the lengths of all"
    else:
        return
    raise ColoError(f"{setting} {need}, which data.streaming=true never reads. Change one of the two.")


@dataclass
class HeadRows(Source):
    """The first rows of a source, in memory."""

    name: str
    head: list[Row]

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        return iter(self.head)

    def digest(self) -> str:
        return digest_of([[row.where, row.kind, repr(row.values), row.first, row.last] for row in self.head])


class PlacedRow(NamedTuple):
    part: int
    record: int
    row: Row


def _placed_rows(parts: SourceParts) -> Iterator[PlacedRow]:
    for part in range(parts.count):
        for record, row in enumerate(parts.rows(part)):
            yield PlacedRow(part, record, row)


@dataclass(frozen=True)
class BlockEncoder:
    """Encodes a block of records just as they would be encoded into the cache."""

    task: Task
    encoding: Encoding
    first: Row

    def __call__(self, records: list[Row]) -> Encoded:
        for record in records:
            require_same_kind(record, self.first)
        tally = Tally()
        rows = list(self.task.encode(records, self.encoding, tally))
        if self.encoding.kind == "packed" and rows:
            rows = [{"input_ids": np.concatenate([row["input_ids"] for row in rows])}]
        return Encoded(rows, fate_warnings(tally.first, self.encoding), tally.stop_token_ids)


class StreamInput(Input):
    """Rows that are encoded as training reaches them."""

    is_checked_whole = False

    def __init__(self, data: Data, sources: list[Source], columns: Columns, task: Task) -> None:
        check_can_stream(data, task)
        self.data, self.names = data, [source.name for source in sources]
        self._columns, self._longest_row = columns, task.longest_row
        self._parts, *val_parts = (parts_of(source, columns, data) for source in sources)
        heads = [_head_of(self._parts, 1), *(_head_of(parts, _MOST_VALIDATION) for parts in val_parts)]
        self.readers = [Reader(head, columns, data) for head in heads]
        self.readers[0].check_kind(self.readers[-1].first)
        if val_parts and sum(map(size_of, heads[1].head)) >= _MOST_VALIDATION:
            logger.info("A stream evaluates on the start of %s, up to %s.", self.names[1], heads[1].head[-1].where)

    @property
    def usual_seq_len(self) -> int | None:
        """Planning needs the longest row, and a stream cannot look for it."""
        return self._longest_row if self.kind == "ids" else None

    def load(self, task: Task, encoding: Encoding, seed: int, id_limit: IdLimit) -> Corpus:
        data, parts = self.data, self._parts
        first = (0, 0)
        val_reader = self.readers[1] if len(self.readers) == 2 else None
        if val_reader is None and data.val_fraction != 0:
            val_reader, first = self._hold_out(encoding)
        val = _encode_validation(val_reader, task, encoding) if val_reader else None

        recipe = StreamRecipe(
            parts,
            BlockEncoder(task, encoding, self.readers[0].first),
            width=task.window(encoding) if encoding.kind == "packed" else None,
            lanes=min(data.stream_lanes, parts.useful_lanes) if data.shuffle else 1,
            seed=seed if data.shuffle else None,
            first=first,
            block_chars=lanes.BLOCK_CHARS,
        )
        order = [recipe.width, recipe.lanes, recipe.first, recipe.block_chars]
        content = digest_of([parts.fingerprint(), recipe_of(task, encoding), self._columns.named, order])
        train = StreamSplit(recipe, encoding.seq_len, content, id_limit)
        return Stream.of(task, encoding, train, val, seed, id_limit)

    def _hold_out(self, encoding: Encoding) -> tuple[Reader | None, tuple[int, int]]:
        """The reader of the first records, which are for validation, and the part and the record that follow them."""
        is_packed = encoding.kind == "packed"
        share = self.data.val_fraction or VAL_FRACTION
        # Packed text is measured in characters, and other rows are counted.
        most = np.inf if self.data.val_fraction else VAL_ROWS * (encoding.seq_len if is_packed else 1)
        seen: list[PlacedRow] = []
        totals = [0]  # the measure of all rows before each
        cost = 0
        for placed in _placed_rows(self._parts):
            seen.append(placed)
            totals.append(totals[-1] + (placed.row.count_characters() if is_packed else 1))
            cost += size_of(placed.row)
            if len(seen) > 1 and (cost >= _LOOKED_AT or totals[-1] * share >= most):
                break
        held = min(max(1, int(np.searchsorted(totals, min(totals[-1] * share, most)))), len(seen) - 1)
        if not totals[held]:
            logger.warning("%s is too short for a stream to hold any of it out for evaluation.", self.names[0])
            return None, (0, 0)
        head = HeadRows(f"the start of {self.names[0]}", [placed.row for placed in seen[:held]])
        return Reader(head, self._columns, self.data), (seen[held].part, seen[held].record)


def _head_of(parts: SourceParts, characters: int) -> HeadRows:
    rows = []
    for placed in _placed_rows(parts):
        rows.append(placed.row)
        characters -= size_of(placed.row)
        if characters <= 0:
            break
    return HeadRows(parts.name, rows)


def _encode_validation(reader: Reader, task: Task, encoding: Encoding) -> CorpusSplit:
    store = reader.encode(task, encoding)
    report_fates(reader.source.name, store, encoding)
    return whole_split(store, reader.source.name, task, encoding)

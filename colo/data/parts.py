"""A source cut into parts, each of which a stream can read without those before it."""

from __future__ import annotations

import io
import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from textwrap import shorten
from typing import IO, Any

import xxhash

from colo.data import arrow, sources
from colo.data.cache import digest_of
from colo.data.columns import Columns
from colo.data.json_files import has_a_record_a_line, holds_json_rows, read_json_lines
from colo.data.rows import MAX_RECORD_CHARS, Row, too_large
from colo.data.settings import Data
from colo.data.text import COMPRESSIONS, ByteSpan, open_bytes, read_plain_text, suffix_of
from colo.errors import ColoError

PART_BYTES = 2**20
_PART_ROWS = 1024  # of a dataset on disk
_SAMPLED_FILES, _SAMPLED_BYTES = 64, 2**16
# Where plain text may be cut, best first: between words, before a line end, or between any two characters.
_TEXT_CUTS = [re.compile(cut) for cut in (rb"\w(?= \w)", rb"[^\r\n](?=\r?\n)", rb"[^\r](?=[^\x80-\xbf])")]


class SourceParts(ABC):
    """`count` parts which, read in order, give the source's rows. Some may be empty."""

    name: str
    count: int
    useful_lanes: int  # with more, some would have next to nothing to read

    @abstractmethod
    def rows(self, part: int) -> Iterator[Row]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells one source from another, wherever it lies, without reading it all."""


def parts_of(source: sources.Source, columns: Columns, data: Data) -> SourceParts:
    if isinstance(source, sources.Files):
        return FileParts(source, columns, data)
    if isinstance(source, sources.HubDataset):
        return DatasetParts(source, columns, data)
    raise ColoError("data.streaming=true needs a data.path. Give one, or leave data.streaming unset.")


class FileParts(SourceParts):
    """JSON Lines and plain text are cut by bytes, and Parquet by row groups. Any other file is one part."""

    def __init__(self, source: sources.Files, columns: Columns, data: Data) -> None:
        self.name, self._columns, self._data = source.name, columns, data
        self._paths = [path.absolute() for path in source.paths]
        self._sizes = [size for size, _ in source.stamp()]
        self._part_bytes = PART_BYTES
        counts = [self._count_parts(path, size) for path, size in zip(self._paths, self._sizes, strict=True)]
        *self._starts, self.count = 0, *accumulate(counts)
        self.useful_lanes = max(1, min(self.count, sum(self._sizes) // self._part_bytes))
        self._forms: dict[Path, str | None] = {}

    def _count_parts(self, path: Path, size: int) -> int:
        """By name and size alone, since there may be too many files to open."""
        if path.suffix.lower() in (*COMPRESSIONS, ".json"):
            return 1
        if sources.has_format_suffix(path) and suffix_of(path) not in sources.JSON | sources.PARQUET:
            return 1
        return max(1, size // self._part_bytes)

    def rows(self, part: int) -> Iterator[Row]:
        file = bisect_right(self._starts, part) - 1
        path, size, number = self._paths[file], self._sizes[file], part - self._starts[file]
        if not path.is_file() or path.stat().st_size != size:
            raise ColoError(f"{path} was changed or removed while it was being streamed. Run again once it is whole.")
        count = self._count_parts(path, size)
        if suffix_of(path) in sources.PARQUET:
            return arrow.read_parquet(path, self._columns, number, count)
        if count > 1 and path not in self._forms:
            self._forms[path] = self._form_of(path)
        form = self._forms.get(path)
        if form is None:
            return sources.read_file(path, self._columns, self._data) if number == 0 else iter(())

        find_cut = _cut_between_lines if form == "lines" else _cut_between_words
        is_last = number == count - 1
        with open_bytes(path) as stream:
            start = find_cut(stream, number * self._part_bytes) if number else 0
            stop = size if is_last else find_cut(stream, (number + 1) * self._part_bytes)
        span = ByteSpan(start, stop, is_last)
        if form == "lines":
            return read_json_lines(path, self._columns, None, span)
        return read_plain_text(path, form, None, span)

    def _form_of(self, path: Path) -> str | None:
        """`lines` for JSON Lines, the kind of its rows for plain text, or None if it must be read from its start."""
        with open_bytes(path) as stream:
            start = stream.read(PART_BYTES)
        ends_lines_with_returns = b"\r" in start and b"\n" not in start
        if self._data.encoding or not json.detect_encoding(start[:4]).startswith("utf-8") or ends_lines_with_returns:
            return None
        if suffix_of(path) in sources.JSON or (not self._data.delimiter and holds_json_rows(path, self._columns, None)):
            return "lines" if has_a_record_a_line(path, None) else None
        return sources.plain_text_kind(path, self._columns, self._data)

    def fingerprint(self) -> str:
        """Every file's size, and both ends of some of the files."""
        digest = xxhash.xxh3_128()
        stride = -(-len(self._paths) // _SAMPLED_FILES)
        for path, size in zip(self._paths[::stride], self._sizes[::stride], strict=True):
            with open_bytes(path, decompress=False) as stream:
                for start in (0, max(0, size - _SAMPLED_BYTES)):
                    stream.seek(start)
                    digest.update(stream.read(_SAMPLED_BYTES))
        return digest_of([self._sizes, self.count, digest.hexdigest()])


def _cut_between_lines(stream: IO[bytes], offset: int) -> int:
    """The start of the first line after the byte at `offset`."""
    stream.seek(offset)
    longest = 4 * MAX_RECORD_CHARS  # in bytes of UTF-8
    if len(stream.readline(longest)) == longest:
        raise too_large(f"{stream.name} from byte {offset}")
    return stream.tell()


def _cut_between_words(stream: IO[bytes], offset: int) -> int:
    """A place soon after `offset` that no token is likely to span."""
    stream.seek(offset)
    ahead = stream.read(io.DEFAULT_BUFFER_SIZE)
    for cut in _TEXT_CUTS:
        if found := cut.search(ahead):
            return offset + found.end()
    return offset


class DatasetParts(SourceParts):
    """The files of a dataset on the hub, or runs of the rows of one on disk. It pickles as its name."""

    def __init__(self, source: sources.HubDataset, columns: Columns, data: Data) -> None:
        self.name, self._columns = source.name, columns
        self._origin = (source.path, data.subset, source.split)
        vars(self)["_dataset"] = source.dataset
        self.count = self.useful_lanes = _count_shards(source.dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_dataset"}

    @cached_property
    def _dataset(self) -> Any:
        path, subset, split = self._origin
        dataset = arrow.load_splits(path, subset, "path", streaming=True).get(split)
        if dataset is None or _count_shards(dataset) != self.count:
            raise ColoError(f"{self.name} has changed since the run began. Start it again.")
        return dataset

    def rows(self, part: int) -> Iterator[Row]:
        name = f"{self.name}, shard {part}"
        tables = self._tables(part, name)
        # A streamed dataset may not know its columns until it has read some rows.
        if (first := next(tables, None)) is not None:
            yield from arrow.read_batches(chain([first], tables), first.schema, name, self._columns)

    def _tables(self, part: int, name: str) -> Iterator[Any]:
        dataset = self._dataset
        try:
            yield from dataset.shard(self.count, part, contiguous=True).with_format("arrow").iter(arrow.BATCH_ROWS)
        except Exception as error:  # The hub's client and each format's builder raise types of their own.
            reason = shorten(f"{type(error).__name__}: {error}", 300)
            raise ColoError(f"{name} cannot be read ({reason}). If the connection failed, resume the run.") from None

    def fingerprint(self) -> str:
        """The number of parts, and the first row of the first and the last."""
        rows = [next(self.rows(part), None) for part in sorted({0, self.count - 1})]
        return digest_of([self.count, [row and row.values for row in rows]])


def _count_shards(dataset: Any) -> int:
    import datasets

    if isinstance(dataset, datasets.IterableDataset):
        return dataset.num_shards
    return max(1, len(dataset) // _PART_ROWS)

"""CSV and TSV as people, spreadsheets, pandas and R save them. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from pathlib import Path

from colo.data import table_header
from colo.data.columns import Columns, plain_name
from colo.data.rows import MAX_RECORD_CHARS, Row, too_large
from colo.data.settings import Data
from colo.data.table_header import NO_DELIMITER, Header
from colo.data.text import lines_of, open_text, suffix_of
from colo.errors import ColoError

_STREAM_SAMPLE = 10_000  # the records by which a stream settles a table's quoting


class _Quoting(Enum):
    """How a file writes a quote that is part of a cell."""

    DOUBLED = auto()  # "say ""hi""", as the CSV standard has it
    ESCAPED = auto()  # "say \"hi\"", as R's `write.table` does
    NONE = auto()  # say "hi", as most TSV corpora do, in which no cell is quoted


@dataclass(frozen=True)
class _Table:
    """One way of reading a file."""

    path: Path
    encoding: str | None
    header: Header
    quoting: _Quoting = _Quoting.DOUBLED
    has_row_names: bool = False  # each record begins with a cell that the header has no name for
    sample: int | None = None  # how many records settle the quoting, if not all

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record's line and cells. Blank records and repeats of the header are passed over."""
        names = [plain_name(name) for name in self.header.names]
        least_cells = _filled_width(names)
        for line, cells in self._parse():
            if not (filled_width := _filled_width(cells)) or self._repeats_header(line, cells, names):
                continue
            if self.has_row_names:
                cells, filled_width = cells[1:], filled_width - 1
            if len(cells) < least_cells or filled_width > len(names):
                raise ColoError(
                    f"{self.path}, line {line}: {len(cells)} cells, but the header on line {self.header.line} has "
                    f"{len(names)}. Give the row every cell, and put double quotes around any that holds "
                    f"{self.header.delimiter!r} or a line break."
                )
            yield line, cells

    def count_records(self) -> int | ColoError:
        """The number of records, or the fault that stops this way of reading."""
        try:
            return sum(1 for _ in islice(self.records(), self.sample))
        except ColoError as error:
            return error

    def _parse(self) -> Iterator[tuple[int, list[str]]]:
        with open_text(self.path, self.encoding) as stream:
            lines: Iterator[str] = islice(lines_of(stream, self.path), self.header.line, None)
            if self.quoting is _Quoting.ESCAPED:
                lines = map(_double_escaped_quotes, lines)
            reader = csv.reader(
                lines,
                delimiter=self.header.delimiter,
                quoting=csv.QUOTE_NONE if self.quoting is _Quoting.NONE else csv.QUOTE_MINIMAL,
                skipinitialspace=self.header.padded,
                strict=True,
            )
            line = self.header.line + 1
            try:
                for cells in reader:
                    yield line, cells
                    line = self.header.line + reader.line_num + 1
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(f"{self.path}, line {line}") from None
                raise ColoError(
                    f"{self.path}, line {line}: a quoted cell does not end properly ({error}). Close the quote and "
                    "double any quote inside it, or set data.quoted=false if quotes are ordinary characters here."
                ) from None

    def _repeats_header(self, line: int, cells: list[str], names: list[str]) -> bool:
        """Files that were joined keep their headers. In a table of one column, such a line may be a true row."""
        if len(names) == 1 or len(cells[0]) > 256 or plain_name(cells[0]) not in names:
            return False
        found = [plain_name(cell) for cell in cells[: _filled_width(cells)]]
        expected = names[: _filled_width(names)]
        if found != expected and sorted(found) == sorted(expected):
            raise ColoError(
                f"{self.path}, line {line}: a second header, with the columns of line {self.header.line} in another "
                "order. Give each table its own file."
            )
        return found == expected


def read_table(path: Path, columns: Columns, data: Data) -> Iterator[Row]:
    lines = _first_lines(path, data)
    if not any(line.strip() for line in lines):
        return
    header = table_header.find_header(lines, path, columns, data.delimiter)
    if header is None:
        raise table_header.missing_header(lines, path, columns, data.delimiter)
    sample = _STREAM_SAMPLE if data.streaming else None
    table = _Table(path, data.encoding, header, has_row_names=_has_row_names(header, lines), sample=sample)
    table = _settle_quoting(table, data.quoted)
    records = table.records()
    if sample and data.quoted is None and _may_have_bare_quotes(table) and len(header.names) > 1:
        records = _refusing_doubtful_line_breaks(table)
    for line, cells in records:
        yield columns.table_row(header.match, header.names, cells, f"{path}, line {line}")


def holds_table_rows(path: Path, columns: Columns, data: Data) -> bool:
    """Whether a file that could be plain text is a table of the task's columns, as a spreadsheet's `.txt` is."""
    try:
        lines = _first_lines(path, data)
        header = table_header.find_header(lines, path, columns, None)
    except ColoError:
        return False
    if header is None or header.line > 1 or header.named_count == 1:
        return False
    return table_header.is_rectangular(header, lines) or _has_row_names(header, lines)


def _first_lines(path: Path, data: Data) -> list[str]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(path, data.encoding) as stream:
        return list(islice(lines_of(stream, path), table_header.SEARCH_LINES))


def _filled_width(cells: list[str]) -> int:
    """The number of cells, less the blank ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _double_escaped_quotes(line: str) -> str:
    """R escapes nothing but quotes, so the `escapechar` of `csv` would swallow the text's own backslashes."""
    return line.replace('\\"', '""')


def _has_row_names(header: Header, lines: list[str]) -> bool:
    """R's `write.table` begins each record with its name, by default its number, and gives that column no header."""
    if header.delimiter == NO_DELIMITER:
        return False
    if header.quoted:
        lines = [_double_escaped_quotes(line) for line in lines]
    records = table_header.sample_records(header, lines)
    one_more = len(header.names) + 1
    if {len(cells) for cells in records} != {one_more} or not any(cells[-1].strip() for cells in records):
        return False
    # A stray delimiter in each row's text would also add a cell, but not one that is a different number each time.
    row_names = [cells[0] for cells in records]
    return len(set(row_names)) == len(row_names) and (header.quoted or all(map(str.isdigit, row_names)))


def _settle_quoting(table: _Table, quoted: bool | None) -> _Table:
    """The way of reading quotes that gives a whole table. `quoted` is the user's word on it, if any."""
    header = table.header
    if quoted is False:
        return replace(table, quoting=_Quoting.NONE)
    if header.quoted and isinstance(table.count_records(), ColoError):
        escaped = replace(table, quoting=_Quoting.ESCAPED)
        if not isinstance(escaped.count_records(), ColoError):
            return escaped
    if quoted or not _may_have_bare_quotes(table):
        return table
    return _settle_tsv(table)


def _may_have_bare_quotes(table: _Table) -> bool:
    header = table.header
    is_tsv = header.delimiter == "\t" or (header.delimiter == NO_DELIMITER and suffix_of(table.path) != ".csv")
    return is_tsv and not header.quoted


def _refusing_doubtful_line_breaks(table: _Table) -> Iterator[tuple[int, list[str]]]:
    """The records of a TSV whose quoting a sample settled. Two stray quotes later on would swallow the rows between."""
    bare = replace(table, quoting=_Quoting.NONE)
    is_surely_quoted = isinstance(bare.count_records(), ColoError)
    for line, cells in table.records():
        if not is_surely_quoted and any("\n" in cell for cell in cells):
            raise ColoError(
                f"{table.path}, line {line}: the quote here may open a cell of several lines or be an ordinary "
                "character. Say which with data.quoted=true or data.quoted=false."
            )
        yield line, cells


def _settle_tsv(quoted: _Table) -> _Table:
    """Spreadsheets quote cells in TSV and most corpora do not, so read it both ways."""
    bare = replace(quoted, quoting=_Quoting.NONE)
    quoted_count, bare_count = quoted.count_records(), bare.count_records()
    if isinstance(quoted_count, ColoError):
        if isinstance(bare_count, ColoError):
            # The reading that got further is more likely the right one.
            raise max(quoted_count, bare_count, key=_line_of)
        return bare
    if isinstance(bare_count, ColoError) or bare_count == quoted_count or len(quoted.header.names) == 1:
        return quoted

    for line, cells in quoted.records():
        if any("\n" in cell for cell in cells):
            raise ColoError(
                f"{quoted.path}, line {line}: the quote here may open a cell of several lines ({quoted_count} rows in "
                f"all) or be an ordinary character ({bare_count} rows). Say which with data.quoted=true or "
                "data.quoted=false."
            )
    # The counts differ only by rows that are skipped once unquoted: empty ones, and repeats of the header.
    return quoted


def _line_of(error: ColoError) -> int:
    found = re.search(r", line (\d+):", str(error))
    return int(found[1]) if found else 0

"""CSV and TSV as people save them. Every cell stays the text that was typed."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from colo.data.rows import MAX_RECORD_CHARS, Columns, Match, Row, too_large
from colo.data.settings import Data
from colo.data.text import lines_of, open_text, suffix_of
from colo.errors import ColoError

_HEADER_SEARCH_LINES = 50
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _Table:
    path: Path
    encoding: str | None
    header_line: int
    header: list[str]
    match: Match
    delimiter: str
    padded: bool = False
    quoted: bool = True

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record below the header, with the line on which it starts."""
        width = len(self.header)
        named = max(i for i, name in enumerate(self.header) if name.strip()) + 1
        with open_text(self.path, self.encoding) as stream:
            reader = csv.reader(
                islice(lines_of(stream, self.path), self.header_line, None),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=self.padded,
                strict=True,
            )
            line = self.header_line + 1
            try:
                for cells in reader:
                    filled = max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)
                    if filled and (len(cells) < named or filled > width):
                        raise ColoError(
                            f"{self.path}, line {line}: {len(cells)} cells, but the header on line "
                            f"{self.header_line} has {width}. Give the row every cell, and put double quotes "
                            f"around any that holds {self.delimiter!r} or a line break."
                        )
                    if filled and (width == 1 or cells != self.header):
                        yield line, cells
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(f"{self.path}, line {line}") from None
                raise ColoError(
                    f"{self.path}, line {line}: a quoted cell does not end properly ({error}). Close the quote and "
                    "double any quote inside it, or set data.quoted=false if quotes are ordinary characters here."
                ) from None


def read_table(path: Path, columns: Columns, data: Data) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    table = _find_header(path, columns, data)
    if table is None:
        return
    if data.quoted is not None:
        table = replace(table, quoted=data.quoted)
    elif table.delimiter == "\t" or (table.delimiter == _NO_DELIMITER and suffix_of(path) != ".csv"):
        table = _settle_quoting(table)
    for line, cells in table.records():
        values = {role: cells[i] for role, i in table.match.columns.items()}
        yield Row(f"{path}, line {line}", table.match.kind, values, column_names=table.match.names)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _find_header(path: Path, columns: Columns, data: Data) -> _Table | None:
    """The header is the first line that names the task's columns, and that also tells the delimiter."""
    with open_text(path, data.encoding) as stream:
        lines = list(islice(lines_of(stream, path), _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in lines):
        return None
    delimiters = data.delimiter or ",\t;|"
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            if not (match := columns.match(names, f"{path}, line {number}")):
                continue
            if number > 1 and _is_a_record(lines, number - 1, delimiter, match):
                continue
            if len(names) == 1:
                return _Table(path, data.encoding, number, names, match, _NO_DELIMITER)
            padded = _is_padded(line, lines[number:], delimiter, gaps=len(names) - 1)
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded))
            return _Table(path, data.encoding, number, header, match, delimiter, padded)
    raise _no_header(path, lines, delimiters, columns)


def _is_padded(header: str, lines: list[str], delimiter: str, gaps: int) -> bool:
    """A space after the delimiter is layout only if every unquoted cell has it; otherwise it belongs to the text."""
    whole = [line for line in lines if line.count('"') % 2 == 0 and line.strip(delimiter + " \n")]
    return header.count(delimiter + " ") >= gaps and all(
        line.count(delimiter + " ") + line.count(delimiter + '"') >= gaps
        for line in whole
        if line.count(delimiter) >= gaps
    )


def _is_a_record(lines: list[str], index: int, delimiter: str, match: Match) -> bool:
    """Whether a line that could be the header is just a row in which, say, a `type` column holds "text"."""
    rows = [[cell.strip() for cell in _cells(line, delimiter)] for line in lines]
    line = rows[index]
    if len(line) == 1 or len(rows[index - 1]) != len(line) or not all(rows[index - 1]):
        return False
    others = [row for row in rows if len(row) == len(line) and row != line]
    return any(cell.isdigit() for cell in line) or any(
        row[i] == line[i] for row in others for i in match.columns.values()
    )


def _no_header(path: Path, lines: list[str], delimiters: str, columns: Columns) -> ColoError:
    """Report as the header the first line of the commonest shape, which passes over a title."""
    shapes: dict[tuple[str, int], list[int]] = {}
    for delimiter in delimiters:
        for index, line in enumerate(lines):
            if (width := sum(1 for cell in _cells(line, delimiter) if cell.strip())) > 1:
                shapes.setdefault((delimiter, width), []).append(index)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    (delimiter, _), indices = max(shapes.items(), key=lambda item: len(item[1]), default=((",", 1), filled))
    index = indices[0] if 2 * len(indices) > len(filled) else filled[0]
    if index not in indices:
        delimiter = max(delimiters, key=lines[index].count)
    return columns.missing(_cells(lines[index], delimiter), f"{path}, line {index + 1}")


def _settle_quoting(table: _Table) -> _Table:
    """Spreadsheets quote cells in TSV and most corpora do not, so see which reading gives a whole table."""
    bare = replace(table, quoted=False)
    try:
        starts = sum(1 for _ in table.records())
    except ColoError as quoted_error:
        try:
            sum(1 for _ in bare.records())
        except ColoError as bare_error:
            raise max(quoted_error, bare_error, key=_line_of) from None
        return bare
    try:
        bare_starts = sum(1 for _ in bare.records())
    except ColoError:
        return table
    if bare_starts == starts or len(table.header) == 1:
        return table
    line = next((line for line, cells in table.records() if any("\n" in cell for cell in cells)), None)
    if line is None:
        # The counts differ only by rows that are skipped once unquoted: empty ones, and repeats of the header.
        return table
    raise ColoError(
        f"{table.path}, line {line}: the quote here may open a cell of several lines ({starts} rows in all) or be "
        f"an ordinary character ({bare_starts} rows). Say which with data.quoted=true or data.quoted=false."
    )


def _line_of(error: ColoError) -> int:
    digits = str(error).partition(", line ")[2].partition(":")[0]
    return int(digits) if digits.isdigit() else 0

"""Finds a table's header among its first lines, and with it the delimiter.

The header is the line that names the task's columns. That is surer than `csv.Sniffer`, which guesses from how often
each character occurs, and is misled by a title, by commas in the text and by a table of one column.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from colo.data.columns import Columns, Match
from colo.errors import ColoError

SEARCH_LINES = 50
# A table of one column is read with a delimiter that no text holds, so that its cells keep their commas.
NO_DELIMITER = "\x1f"
_USUAL_DELIMITERS = ",\t;|"


@dataclass(frozen=True)
class Header:
    line: int  # counted from 1, so also the number of lines above the first record
    names: list[str]
    match: Match
    delimiter: str
    padded: bool  # a space follows each delimiter, and is no part of the cell
    quoted: bool  # the names are in quotes, as R writes them

    @property
    def named_count(self) -> int:
        return _count_filled(self.names)


def find_header(lines: list[str], path: Path, columns: Columns, delimiter: str | None) -> Header | None:
    """`lines` are the file's first few, and `delimiter` is the user's, if any."""
    candidates = _candidates(lines, path, columns, delimiter)
    first = next(candidates, None)
    if first is not None and first.named_count == 1:
        # A title such as "Text" or "Messages" looks like the header of one column.
        second = next(candidates, None)
        if second is not None and _is_title_above(first, second, lines):
            return second
    return first


def sample_records(header: Header, lines: list[str]) -> list[list[str]]:
    """The records that are whole within `lines`, as far as those can be read. Blank ones are left out."""
    records = []
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    try:
        for cells in reader:
            if _count_filled(cells):
                records.append(cells)
    except csv.Error:
        pass  # the lines end inside a cell, or hold a fault that the full reading will name
    return records


def is_rectangular(header: Header, lines: list[str]) -> bool:
    """Whether there are records below the header, and all have its number of cells."""
    return {len(cells) for cells in sample_records(header, lines)} == {len(header.names)}


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _candidates(lines: list[str], path: Path, columns: Columns, chosen: str | None) -> Iterator[Header]:
    """Each line that names the task's columns, from the top."""
    for index, line in enumerate(lines):
        # R's `write.table` parts quoted names by spaces.
        delimiters = chosen or _USUAL_DELIMITERS + (" " if line.startswith('"') and '" "' in line else "")
        for delimiter in delimiters:
            match = columns.match(_split(line, delimiter), f"{path}, line {index + 1}")
            if match and not _is_a_record(lines, index, delimiter, match):
                yield _header_at(lines, index, delimiter, match)
                break


def _header_at(lines: list[str], index: int, delimiter: str, match: Match) -> Header:
    line = lines[index]
    names, quoted = _split(line, delimiter), line.startswith('"')
    if len(names) == 1:
        return Header(index + 1, names, match, NO_DELIMITER, padded=False, quoted=quoted)
    padded = _is_padded(line, lines[index + 1 :], delimiter, gaps=len(names) - 1)
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded))
    return Header(index + 1, names, match, delimiter, padded, quoted)


def _is_padded(header: str, lines: list[str], delimiter: str, gaps: int) -> bool:
    """A space after the delimiter is layout only if every unquoted cell has it; otherwise it belongs to the text."""
    if header.count(delimiter + " ") < gaps:
        return False
    for line in lines:
        is_whole_record = line.count('"') % 2 == 0 and line.strip(delimiter + " \n") and line.count(delimiter) >= gaps
        if is_whole_record and line.count(delimiter + " ") + line.count(delimiter + '"') < gaps:
            return False
    return True


def _is_a_record(lines: list[str], index: int, delimiter: str, match: Match) -> bool:
    """Whether a line that could be the header is just a row in which, say, a `type` column holds "text"."""
    if index == 0:
        return False
    rows = [list(map(str.strip, _split(line, delimiter))) for line in lines]
    candidate, above = rows[index], rows[index - 1]
    follows_a_full_row = len(above) == len(candidate) and all(above)
    if len(candidate) == 1 or not follows_a_full_row:
        return False
    # A column's name is no number, and is not also among the column's values.
    if any(cell.isdigit() for cell in candidate):
        return True
    others = [row for row in rows if len(row) == len(candidate) and row != candidate]
    return any(row[place] == candidate[place] for row in others for place in match.columns.values())


def _is_title_above(first: Header, second: Header, lines: list[str]) -> bool:
    """Whether `first`, which has one name, is a title, and `second` the true header."""
    between = lines[first.line : second.line - 1]
    if second.named_count == 1:
        return bool(between) and not any(_count_filled(_split(line, first.delimiter)) for line in between)
    only_notes_between = all(_count_filled(_split(line, second.delimiter)) < second.named_count for line in between)
    return only_notes_between and is_rectangular(second, lines)


def missing_header(lines: list[str], path: Path, columns: Columns, chosen: str | None) -> ColoError:
    """The refusal of a table without the task's columns. It lists those of the line that looks most like a header."""
    delimiters = chosen or _USUAL_DELIMITERS
    # The lines that have each shape, which is a delimiter and a number of cells.
    lines_by_shape: dict[tuple[str, int], list[int]] = {}
    for delimiter in delimiters:
        for index, line in enumerate(lines):
            if (width := _count_filled(_split(line, delimiter))) > 1:
                lines_by_shape.setdefault((delimiter, width), []).append(index)

    filled = [index for index, line in enumerate(lines) if line.strip()]
    index = filled[0]
    delimiter = max(delimiters, key=lines[index].count)
    if lines_by_shape:
        # The first line of the commonest shape is below any title.
        commonest = max(lines_by_shape, key=lambda shape: len(lines_by_shape[shape]))
        alike = lines_by_shape[commonest]
        if 2 * len(alike) > len(filled) or index in alike:
            index, delimiter = alike[0], commonest[0]
    return columns.missing(_split(lines[index], delimiter), f"{path}, line {index + 1}")

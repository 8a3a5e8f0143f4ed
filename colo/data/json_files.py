"""JSON Lines and JSON, a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from colo.data.rows import MAX_RECORD_CHARS, Columns, Row, too_large
from colo.data.text import lines_of, open_text, suffix_of
from colo.errors import ColoError

_BLOCK_CHARS = 2**16
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_LINE_DECODER = json.JSONDecoder(strict=False)


def read_json(path: Path, columns: Columns, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as stream:
        start = stream.read(_BLOCK_CHARS).lstrip()
    one_a_line = suffix_of(path) != ".json" and not start.startswith(("[", "{\n"))
    with open_text(path, encoding) as stream:
        if one_a_line:
            yield from _read_lines(stream, path, columns)
        else:
            yield from _Document(stream, path).rows(columns)


def _broken(path: Path, line: int, problem: str) -> ColoError:
    return ColoError(f"{path}, line {line}: this is not valid JSON ({problem}). Mend or remove the record.")


def _read_lines(stream: IO[str], path: Path, columns: Columns) -> Iterator[Row]:
    for number, line in enumerate(lines_of(stream, path), 1):
        if line.isspace() or not line:
            continue
        try:
            record = _LINE_DECODER.decode(line.rstrip())
        except json.JSONDecodeError as error:
            raise _broken(path, number, f"{error.msg}: column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise _broken(path, number, str(error)) from None
        yield columns.row(record, f"{path}, line {number}")


class _Document:
    """Decodes the items of a top-level list one by one, so that the list may be of any size."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self.stream, self.path = stream, path
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def rows(self, columns: Columns) -> Iterator[Row]:
        while mark := self._peek():
            if mark == "[":
                yield from self._list(columns)
            else:
                where = f"{self.path}, line {self.line}"
                yield from _unwrap(self._value(), where, columns)

    def _list(self, columns: Columns) -> Iterator[Row]:
        self.at += 1
        while self._peek() != "]":
            where = f"{self.path}, line {self.line}"
            yield columns.row(self._value(), where)
            if self._peek() == ",":
                self.at += 1
            elif self._peek() != "]":
                raise _broken(self.path, self.line, "Expecting ',' or ']'")
        self.at += 1

    def _read_more(self) -> bool:
        block = self.stream.read(max(_BLOCK_CHARS, len(self.text) - self.at))
        if block:
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self.text, self.at):
                self._advance(space.end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No token spans a line, so an error with a line end after it is not for want of more text.
                if self.text.find("\n", error.pos) < 0:
                    if len(self.text) - self.at > MAX_RECORD_CHARS:
                        raise too_large(f"{self.path}, line {self.line}") from None
                    if self._read_more():
                        continue
                below = self.text.count("\n", self.at, error.pos)
                within = f", in the record that starts on line {self.line}" if below else ""
                raise _broken(self.path, self.line + below, error.msg + within) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self.path, self.line, str(error)) from None
            self._advance(end)
            return value


def _unwrap(value: Any, where: str, columns: Columns) -> Iterator[Row]:
    """A top-level object is a record, a table by columns, or a wrapper such as {"data": [...]}."""
    if not isinstance(value, dict):
        yield columns.row(value, where)
        return
    row = columns.try_row(value, where)
    if row and all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in value.values()):
        # pandas writes each column as an object keyed by row number.
        for number in next(iter(value.values())):
            yield columns.row({name: cells.get(number) for name, cells in value.items()}, f"{where}, row {number}")
        return
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    if row is None:
        tables = {key: items for key, items in lists.items() if isinstance(items[0], dict)}
        if len(tables) > 1:
            raise ColoError(f"{where}: the rows could be those under any of {list(tables)}. Give each its own file.")
        records = next(iter(tables.values()), [value])
    elif len(lists) == len(value) and not any(
        isinstance(items, list) and items and isinstance(items[0], int | dict)
        for role, items in row.values.items()
        if role != "label"
    ):
        if len({len(items) for items in lists.values()}) > 1:
            raise ColoError(f"{where}: the columns {list(lists)} differ in length. Give each one value a row.")
        records = [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    else:
        yield row
        return
    for number, record in enumerate(records, 1):
        yield columns.row(record, f"{where}, record {number}")

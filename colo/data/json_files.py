"""JSON Lines and JSON, a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from colo.data.columns import Columns
from colo.data.json_tables import rows_of_object
from colo.data.rows import MAX_RECORD_CHARS, Row, too_large
from colo.data.text import ByteSpan, lines_of, name_of, open_text, suffix_of
from colo.errors import ColoError

_BLOCK_CHARS = 2**16
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_START_OF_RECORDS = re.compile(r'(\[\s*)?\{\s*"')
# A line may hold a raw tab inside a string.
_LINE_DECODER = json.JSONDecoder(strict=False)


def read_json(path: Path, columns: Columns, encoding: str | None) -> Iterator[Row]:
    """Either format may come under the other's suffix. A document is read as any number of values in a row."""
    if has_a_record_a_line(path, encoding):
        yield from read_json_lines(path, columns, encoding)
        return
    with open_text(path, encoding) as stream:
        yield from _Document(stream, path).rows(columns)


def has_a_record_a_line(path: Path, encoding: str | None) -> bool:
    return suffix_of(path) != ".json" and not _start_of(path, encoding).startswith(("[", "{\n"))


def read_json_lines(path: Path, columns: Columns, encoding: str | None, span: ByteSpan | None = None) -> Iterator[Row]:
    with open_text(path, encoding, span) as stream:
        yield from _read_lines(stream, name_of(path, span), columns)


def holds_json_rows(path: Path, columns: Columns, encoding: str | None) -> bool:
    """Whether a file whose suffix does not say so begins with a JSON record that has the task's columns."""
    try:
        if not _START_OF_RECORDS.match(_start_of(path, encoding)):
            return False
        return next(read_json(path, columns, encoding), None) is not None
    except ColoError:
        return False


def _start_of(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as stream:
        return stream.read(_BLOCK_CHARS).lstrip()


def _broken(path: Path | str, line: int, problem: str) -> ColoError:
    return ColoError(f"{path}, line {line}: this is not valid JSON ({problem}). Mend or remove the record.")


def _read_lines(stream: IO[str], path: str, columns: Columns) -> Iterator[Row]:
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
    """Decodes the items of a top-level list one by one. `json.load` would hold a list of any size in memory."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self.stream, self.path = stream, path
        self.decoder = json.JSONDecoder()
        self.buffer = ""  # the part of the file that is in memory
        self.place = 0  # how much of the buffer has been decoded
        self.line = 1  # the line of the file on which that place is

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def rows(self, columns: Columns) -> Iterator[Row]:
        while next_char := self._peek():
            if next_char == "[":
                yield from self._rows_of_list(columns)
                continue
            where, value = self.where, self._decode_value()
            if isinstance(value, dict):
                yield from rows_of_object(value, where, columns)
            else:
                yield columns.row(value, where)

    def _rows_of_list(self, columns: Columns) -> Iterator[Row]:
        self.place += len("[")
        while self._peek() != "]":
            where, record = self.where, self._decode_value()
            yield columns.row(record, where)
            if self._peek() == ",":
                self.place += len(",")
            elif self._peek() != "]":
                raise _broken(self.path, self.line, "Expecting ',' or ']'")
        self.place += len("]")

    def _read_more(self) -> bool:
        """Returns whether there was more. The buffer at least doubles, so a long value is decoded only a few times."""
        block = self.stream.read(max(_BLOCK_CHARS, len(self.buffer) - self.place))
        if block:
            self.buffer, self.place = self.buffer[self.place :] + block, 0
        return bool(block)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.place, to)
        self.place = to

    def _peek(self) -> str:
        """Passes over spaces, and returns the character after them, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self.buffer, self.place):
                self._advance(space.end())
            if self.place < len(self.buffer) or not self._read_more():
                return self.buffer[self.place : self.place + 1]

    def _decode_value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.place)
            except json.JSONDecodeError as error:
                # No token spans a line, so an error with a line end after it is not for want of more text.
                if self.buffer.find("\n", error.pos) < 0:
                    if len(self.buffer) - self.place > MAX_RECORD_CHARS:
                        raise too_large(self.where) from None
                    if self._read_more():
                        continue
                lines_below = self.buffer.count("\n", self.place, error.pos)
                within = f", in the record that starts on line {self.line}" if lines_below else ""
                raise _broken(self.path, self.line + lines_below, error.msg + within) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self.path, self.line, str(error)) from None
            self._advance(end)
            return value
